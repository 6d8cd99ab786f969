# Every build of the tests compiles the targets, so that they keep up with the code. The preset `asan` links them.
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL files.cpp images.cpp main.cpp mutator.cpp settings.cpp texts.cpp)
target_include_directories(fuzz_targets PRIVATE "${PROJECT_SOURCE_DIR}/tests/unit")
target_link_libraries(fuzz_targets PUBLIC stoker_guard stoker_server)
add_dependencies(unit_tests fuzz_targets)
if(NOT STOKER_SANITIZE MATCHES "address")
  target_compile_options(fuzz_targets PRIVATE -O0)
  return()
endif()

add_executable(fuzz EXCLUDE_FROM_ALL)
target_link_libraries(fuzz PRIVATE fuzz_targets)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)

# Only the parsers report their coverage, which would slow everything else for nothing.
set(coverage -fsanitize=fuzzer-no-link)
foreach(folder formats image text models)
  target_compile_options(stoker_${folder} PRIVATE ${coverage})
endforeach()
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/tools/guard/config_ini.cpp TARGET_DIRECTORY stoker_guard
             APPEND PROPERTY COMPILE_OPTIONS ${coverage})
foreach(source net/event_stream_parser server/json/parser state/tiers/cache_folder state/tiers/disk_tier)
  string(REGEX MATCH "^[a-z]+" folder ${source})
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/${source}.cpp TARGET_DIRECTORY stoker_${folder}
               APPEND PROPERTY COMPILE_OPTIONS ${coverage})
endforeach()
