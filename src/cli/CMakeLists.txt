stoker_library(cli USES server hub bench tune LINK CLI11::CLI11 PkgConfig::toml EXCLUDE "/main\\.cpp$")
# These parse a few words once; optimising their libraries' templates only slows the build.
set_source_files_properties(command_line.cpp config_file.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(stoker main.cpp)
# Nothing refers to a subcommand's file, which registers itself, so the linker must be told to keep it.
target_link_libraries(stoker PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,stoker_cli>")
target_compile_definitions(stoker PRIVATE STOKER_VERSION="${PROJECT_VERSION}")
