#pragma once

#include <string>
#include <string_view>

namespace stoker {

// The bytes that a data: URL holds in base64, or that bare base64 stands for. Line breaks, missing padding
// and the alphabet for URLs are all taken. Anything else is an Error, worded as in decode.h: nothing is
// fetched or opened.
std::string read_inline_data(std::string_view url);

std::string make_data_url(std::string_view media_type, std::string_view bytes);

}  // namespace stoker
