stoker_library(cli USES server hub bench LINK CLI11::CLI11 PkgConfig::toml EXCLUDE "/main\\.cpp$")

add_executable(stoker main.cpp)
target_link_libraries(stoker PRIVATE stoker_cli)
target_compile_definitions(stoker PRIVATE STOKER_VERSION="${PROJECT_VERSION}")
