#pragma once

#include <string>

#include "generate/conversation.h"

namespace stoker::cli {

// Reads a PNG, JPEG or WebP file of the user's. Throws Error.
Attachment read_image_file(const std::string& path);

// A path as it is typed after a command, or as a terminal writes it for a file that is dragged in: in quotes,
// with backslashes, or with a tilde.
std::string typed_path(std::string_view typed);

}  // namespace stoker::cli
