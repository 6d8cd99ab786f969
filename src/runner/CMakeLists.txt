stoker_library(runner USES models step)

add_executable(draft_probe EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/draft_probe.cpp")
target_link_libraries(draft_probe PRIVATE stoker_runner)
target_compile_options(draft_probe PRIVATE -O0)
add_dependencies(unit_tests draft_probe)

add_executable(groups_probe EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/tests/probes/groups_probe.cpp")
target_link_libraries(groups_probe PRIVATE stoker_runner)
target_compile_options(groups_probe PRIVATE -O0)
add_dependencies(unit_tests groups_probe)
