stoker_library(tune USES bench plan LINK PkgConfig::toml)
