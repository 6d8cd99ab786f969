cmake_minimum_required(VERSION 3.25)
project(stoker VERSION 0.1.0 LANGUAGES CXX)

option(STOKER_CUDA "Build the CUDA device where nvcc is found" ON)
option(STOKER_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/cuda.cmake)
include(cmake/dependencies.cmake)
include(cmake/targets.cmake)
include(packaging/commit.cmake)

enable_testing()
add_custom_target(unit_tests)
add_subdirectory(src)
add_subdirectory(packaging)
add_subdirectory(tests/fuzz)
