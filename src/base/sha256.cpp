#include "base/sha256.h"

#include <openssl/evp.h>

#include "base/error.h"

namespace stoker {

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  STOKER_CHECK(context_ && EVP_DigestInit_ex2(context_.get(), EVP_sha256(), nullptr) == 1);
}

Sha256& Sha256::add(std::span<const std::byte> bytes) {
  STOKER_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
  return *this;
}

Digest Sha256::finish() {
  Digest digest{};
  STOKER_CHECK(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr) == 1);
  STOKER_CHECK(EVP_DigestInit_ex2(context_.get(), nullptr, nullptr) == 1);
  return digest;
}

std::string to_hex(const Digest& digest) {
  std::string hex;
  for (const uint8_t byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

}  // namespace stoker
