# The presets `asan` and `tsan`. Optimising instrumented code is slow, so only what computes much is optimised.
set(STOKER_SANITIZE "" CACHE STRING "Clang's sanitizers to build with, such as address,undefined")
if(NOT STOKER_SANITIZE)
  return()
endif()

add_compile_options(-fsanitize=${STOKER_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${STOKER_SANITIZE} -fuse-ld=lld)

function(stoker_optimise_hot_code)
  get_directory_property(hot DIRECTORY src/device/cpu BUILDSYSTEM_TARGETS)
  list(FILTER hot INCLUDE REGEX ^stoker_cpu_)
  # UBSan's checks make unrolled kernels take minutes to compile. It sees their source in the portable set.
  foreach(target IN LISTS hot)
    target_compile_options(${target} PRIVATE -Wno-pass-failed)
    if(NOT target STREQUAL "stoker_cpu_portable")
      target_compile_options(${target} PRIVATE -fno-sanitize=undefined)
    endif()
  endforeach()
  list(APPEND hot stoker_device stoker_formats)
  if(STOKER_SANITIZE MATCHES "address")
    list(APPEND hot stoker_text)  # For the fuzzers.
  endif()
  foreach(target IN LISTS hot)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
endfunction()
cmake_language(DEFER CALL stoker_optimise_hot_code)
