#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

struct evp_md_ctx_st;

namespace stoker {

using Digest = std::array<uint8_t, 32>;

class Sha256 {
 public:
  Sha256();

  Sha256& add(std::span<const std::byte> bytes);

  // The digest of all that was added. The object then starts afresh, which is cheaper than making another.
  Digest finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

std::string to_hex(const Digest& digest);

}  // namespace stoker
