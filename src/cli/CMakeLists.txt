stoker_library(cli USES server hub flags bench tune LINK CLI11::CLI11 PkgConfig::edit PkgConfig::toml EXCLUDE "/main\\.cpp$")
# These parse a few words once; optimising their libraries' templates only slows the build.
set_source_files_properties(command_line.cpp completion.cpp config_file.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The one file that a new commit changes.
add_library(stoker_main OBJECT main.cpp)
target_compile_definitions(stoker_main PRIVATE STOKER_VERSION="${PROJECT_VERSION}" STOKER_COMMIT="${STOKER_COMMIT}")
# Nothing refers to a subcommand's file, which registers itself, so the linker must be told to keep it.
target_link_libraries(stoker_main PUBLIC "$<LINK_LIBRARY:WHOLE_ARCHIVE,stoker_cli>")

add_executable(stoker)
target_link_libraries(stoker PRIVATE stoker_main)

# The same program, with a stand-in for make_cuda_device(int).
add_executable(stoker_failing_gpu EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/failing_gpu.cpp")
target_include_directories(stoker_failing_gpu PRIVATE "${PROJECT_SOURCE_DIR}/tests/unit")
target_link_libraries(stoker_failing_gpu PRIVATE stoker_main)
target_compile_options(stoker_failing_gpu PRIVATE -O0)
target_link_options(stoker_failing_gpu PRIVATE
                    LINKER:--wrap=_ZN6stoker16make_cuda_deviceEi,--wrap=_ZN6stoker11why_no_cudaB5cxx11Ei)
add_dependencies(unit_tests stoker_failing_gpu)
