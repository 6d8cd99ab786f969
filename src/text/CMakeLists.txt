stoker_library(text USES formats LINK PkgConfig::pcre2 PkgConfig::utf8proc)
