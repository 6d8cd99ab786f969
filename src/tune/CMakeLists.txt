stoker_library(tune USES bench plan LINK PkgConfig::toml)
# These run a few times per sweep; optimising their libraries' templates only slows the build.
set_source_files_properties(file/model_config.cpp file/sweep_file.cpp report/result_json.cpp
                            PROPERTIES COMPILE_OPTIONS -O0)
