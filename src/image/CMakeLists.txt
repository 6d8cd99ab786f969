stoker_library(image USES base LINK PkgConfig::image_codecs OpenSSL::Crypto)
# Resampling is several times as fast with its loops vectorised.
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS -O3 SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(image_probe EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/image_probe.cpp")
target_link_libraries(image_probe PRIVATE stoker_image)
add_dependencies(unit_tests image_probe)
