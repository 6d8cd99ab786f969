#include "engine/fingerprint.h"

#include <array>
#include <span>

#include <nlohmann/json.hpp>
#include <xxhash.h>

namespace stoker {
namespace {

// Not the program's version, so that caches outlive upgrades. It changes only with a correction to what the
// layers compute, which makes stored state wrong.
constexpr std::string_view kForwardPassRevision = "0.1.0";

// SHA-256 alone would take ten times as long, and whoever chooses the weights needs no collision.
template <typename Range>
void add_part(Sha256& hash, const Range& part) {
  const auto bytes = std::as_bytes(std::span(part));
  const std::array digest{XXH3_128bits(bytes.data(), bytes.size())};
  hash.add(std::as_bytes(std::span(digest)));
}

}  // namespace

std::optional<Digest> hash_fingerprint(const Checkpoint& checkpoint, std::span<const RopeSpec> ropes,
                                       std::string_view state_format, const std::stop_token& stop) {
  Sha256 hash;
  add_part(hash, kForwardPassRevision);
  add_part(hash, state_format);
  // All settings, not only those known to matter today. Unlike JSON text, CBOR takes any bytes in a string.
  add_part(hash, nlohmann::json::to_cbor(checkpoint.metadata()));
  for (const RopeSpec& rope : ropes) {
    add_part(hash, rope.frequencies);
    add_part(hash, std::array{rope.magnitude, static_cast<float>(rope.pairing)});
  }
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (stop.stop_requested()) return std::nullopt;
    add_part(hash, tensor.name);
    add_part(hash, info(tensor.type).name);
    add_part(hash, tensor.shape);
    add_part(hash, tensor.bytes);
    for (const BlockValues* values : {&tensor.scales, &tensor.zeros, &tensor.factors}) {
      if (!values->bytes.empty()) add_part(hash, values->bytes);
    }
    tensor.release_pages();
  }
  return hash.finish();
}

}  // namespace stoker
