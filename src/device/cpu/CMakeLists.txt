# The sources in kernels/ are compiled once per instruction set, each time into a namespace of that name.
function(stoker_cpu_kernels isa)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FLAGS")
  add_library(stoker_cpu_${isa} OBJECT ${arg_SOURCES})
  target_link_libraries(stoker_cpu_${isa} PRIVATE stoker_formats)
  target_compile_definitions(stoker_cpu_${isa} PRIVATE STOKER_ISA=${isa})
  # Without contraction, every instance of a kernel rounds alike.
  target_compile_options(stoker_cpu_${isa} PRIVATE -O2 -ffp-contract=off -fno-math-errno ${arg_FLAGS})
  target_sources(stoker_device PRIVATE $<TARGET_OBJECTS:stoker_cpu_${isa}>)
  if(arg_FLAGS)
    add_test(NAME cpu_${isa}_is_sealed
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa} "-DOBJECTS=$<TARGET_OBJECTS:stoker_cpu_${isa}>"
                     -P ${PROJECT_SOURCE_DIR}/tests/unit/device/check_sealed.cmake)
  endif()
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp stored/kernels/*.cpp)
stoker_cpu_kernels(portable SOURCES ${kernels})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  stoker_cpu_kernels(avx2 SOURCES ${kernels} FLAGS ${avx2})
  stoker_cpu_kernels(avx512 SOURCES ${kernels} FLAGS ${avx512})
  stoker_cpu_kernels(avx512_vnni SOURCES kernels/quantized_formats.cpp stored/kernels/products.cpp
                     FLAGS ${avx512} -mavx512vnni)
  stoker_cpu_kernels(avx512_vbmi SOURCES stored/kernels/products.cpp FLAGS ${avx512} -mavx512vnni -mavx512vbmi)
  stoker_cpu_kernels(avx512_bf16 SOURCES kernels/float_formats.cpp FLAGS ${avx512} -mavx512bf16)
endif()

# The tests' double-precision reference would take minutes unoptimised.
set_source_files_properties(${PROJECT_SOURCE_DIR}/tests/unit/device/reference.cpp
                            DIRECTORY .. PROPERTIES COMPILE_OPTIONS -O2)

add_executable(cpu_kernels EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/cpu_kernels.cpp)
target_link_libraries(cpu_kernels PRIVATE stoker_device)
add_dependencies(unit_tests cpu_kernels)

add_executable(logits_probe EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/logits_probe.cpp)
target_link_libraries(logits_probe PRIVATE stoker_engine)
add_dependencies(unit_tests logits_probe)

add_executable(expert_kernels EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/bench/expert_kernels.cpp)
target_link_libraries(expert_kernels PRIVATE stoker_device)
add_dependencies(unit_tests expert_kernels)
