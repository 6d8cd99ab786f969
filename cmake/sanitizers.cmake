# The presets `asan` and `tsan`.
set(STOKER_SANITIZE "" CACHE STRING "Clang's sanitizers to build with, such as address,undefined")
if(NOT STOKER_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=${STOKER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${STOKER_SANITIZE} -fuse-ld=lld)

# With the checks, unrolled kernels would take a quarter of an hour to compile. UBSan sees their source in the
# portable set. CMake would drop a second -O1, and Clang reads -Og as that.
function(stoker_spare_cpu_kernels)
  get_directory_property(kernel_sets DIRECTORY src/device/cpu BUILDSYSTEM_TARGETS)
  list(FILTER kernel_sets INCLUDE REGEX ^stoker_cpu_)
  foreach(target IN LISTS kernel_sets)
    target_compile_options(${target} PRIVATE -Og)
    target_compile_definitions(${target} PRIVATE STOKER_UNROLL=)
    if(NOT target STREQUAL "stoker_cpu_portable")
      target_compile_options(${target} PRIVATE -fno-sanitize=undefined)
    endif()
  endforeach()
endfunction()
cmake_language(DEFER CALL stoker_spare_cpu_kernels)
