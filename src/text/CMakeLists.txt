stoker_library(text USES formats LINK Boost::headers PkgConfig::pcre2 PkgConfig::utf8proc)

foreach(probe chat_probe tokenizer_probe)
  add_executable(${probe} EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/${probe}.cpp")
  target_link_libraries(${probe} PRIVATE stoker_text)
  target_compile_options(${probe} PRIVATE -O0)
  add_dependencies(unit_tests ${probe})
endforeach()

add_executable(text_bench EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/bench/text_bench.cpp")
target_link_libraries(text_bench PRIVATE stoker_text)
add_dependencies(unit_tests text_bench)
