#include "image/data_url.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <climits>

#include <openssl/evp.h>

#include "base/arithmetic.h"
#include "base/error.h"

namespace stoker {
namespace {

constexpr size_t kMostPrefixBytes = 256;

std::string_view base64_within(std::string_view url) {
  url.remove_prefix(std::min(url.find_first_not_of(" \t\r\n"), url.size()));
  std::string prefix(url.substr(0, kMostPrefixBytes));
  std::ranges::transform(prefix, prefix.begin(), [](unsigned char c) { return std::tolower(c); });
  if (prefix.starts_with("data:")) {
    const size_t comma = prefix.find(',');
    if (comma == std::string::npos || !prefix.substr(0, comma).ends_with(";base64"))
      fail("is a data: URL without \";base64,\"");
    return url.substr(comma + 1);
  }
  if (url.empty() || prefix.find_first_of(":.") != std::string::npos)
    fail("is not inline data. Stoker fetches no URL and opens no file, so send the image itself in base64");
  return url;
}

// For each byte, the one that OpenSSL should see in its place, or 0 for none.
constexpr std::array<char, 256> kPlainBase64 = [] {
  std::array<char, 256> plain{};
  for (int byte = 0; byte < 256; ++byte) plain[byte] = byte == 0 ? '?' : static_cast<char>(byte);
  for (const char dropped : {' ', '\t', '\r', '\n', '='}) plain[dropped] = 0;
  plain['-'] = '+';
  plain['_'] = '/';
  return plain;
}();

}  // namespace

std::string read_inline_data(std::string_view url) {
  const std::string_view given = base64_within(url);
  std::string digits(given.size(), '\0');
  char* end = digits.data();
  for (const unsigned char byte : given) {
    if (const char plain = kPlainBase64[byte]; plain != 0) *end++ = plain;
  }
  const size_t count = end - digits.data();
  digits.resize(count);
  digits.resize(round_up(count, 4), 'A');
  std::string bytes(digits.size() / 4 * 3, '\0');
  const bool is_valid = count % 4 != 1 && digits.size() <= INT_MAX &&
                        EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()),
                                        reinterpret_cast<const uint8_t*>(digits.data()),
                                        static_cast<int>(digits.size())) == std::ssize(bytes);
  if (!is_valid) fail("is not valid base64");
  bytes.resize(count * 3 / 4);
  return bytes;
}

std::string make_data_url(std::string_view media_type, std::string_view bytes) {
  STOKER_CHECK(bytes.size() < INT_MAX / 2);
  std::string url = fmt::format("data:{};base64,", media_type);
  const size_t start = url.size();
  url.resize(start + 4 * divide_up(bytes.size(), 3));
  EVP_EncodeBlock(reinterpret_cast<uint8_t*>(url.data() + start),
                  reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
  return url;
}

}  // namespace stoker
