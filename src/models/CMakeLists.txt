stoker_library(models USES blocks image)

add_executable(model_probe EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/model_probe.cpp")
target_link_libraries(model_probe PRIVATE stoker_models stoker_hub)
target_compile_options(model_probe PRIVATE -O0)
add_dependencies(unit_tests model_probe)
