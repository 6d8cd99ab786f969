stoker_library(base LINK fmt::fmt spdlog::spdlog OpenSSL::Crypto Threads::Threads)
