stoker_library(net USES base LINK Boost::headers CURL::libcurl)
