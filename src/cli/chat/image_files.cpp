#include "cli/chat/image_files.h"

#include <filesystem>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "base/units.h"
#include "cli/options.h"
#include "image/data_url.h"
#include "image/decode.h"

namespace stoker::cli {

Attachment read_image_file(const std::string& path) {
  constexpr uint64_t kMostFileBytes = 256 * kMiB;
  std::error_code unreadable;
  const uint64_t size = std::filesystem::file_size(path, unreadable);
  if (unreadable) fail("cannot read {}: {}.", path, unreadable.message());
  if (size > kMostFileBytes)
    fail("{} is larger than {}. Use a smaller image.", path, format_size(kMostFileBytes));
  std::string file(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(file.data(), std::ssize(file)))
    fail("cannot read {}: {}.", path, std::generic_category().message(errno));
  try {
    const std::string_view media_type = read_image_header(file).media_type;
    return {"image", path, std::make_shared<const std::string>(make_data_url(media_type, file))};
  } catch (const Error& error) {
    fail("{} {}.", path, error.what());
  }
}

std::string typed_path(std::string_view typed) {
  typed.remove_prefix(std::min(typed.find_first_not_of(' '), typed.size()));
  typed = typed.substr(0, typed.find_last_not_of(' ') + 1);
  const bool is_quoted =
      typed.size() >= 2 && typed.front() == typed.back() && (typed[0] == '\'' || typed[0] == '"');
  if (is_quoted) return expand_tilde(std::string(typed.substr(1, typed.size() - 2)));
  std::string path;
  for (size_t i = 0; i < typed.size(); ++i) {
    if (typed[i] == '\\' && i + 1 < typed.size()) ++i;
    path += typed[i];
  }
  return expand_tilde(path);
}

}  // namespace stoker::cli
