#include "formats/gguf.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/error.h"

namespace stoker {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxGgufValues = 1 << 24;   // The largest vocabularies need about two million.
constexpr uint64_t kMaxGgufEntries = 1 << 18;  // Keys, or tensors.
constexpr uint32_t kMaxGgufDimensions = 4;
constexpr int kMaxGgufArrayDepth = 8;

enum class GgufValueType : uint32_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUint64,
  kInt64,
  kFloat64
};

struct GgufTensorEntry {
  std::string name;
  std::vector<uint64_t> shape;
  DType type;
  uint64_t offset;
};

class GgufReader {
 public:
  explicit GgufReader(const ModelFile& file) : file_(file) {}

  std::vector<StoredTensor> read(nlohmann::json& metadata) {
    check_signature();
    const uint64_t tensor_count = read_count(kMaxGgufEntries, "tensors");
    metadata = read_metadata(read_count(kMaxGgufEntries, "keys"));
    std::vector<GgufTensorEntry> entries(tensor_count);
    for (GgufTensorEntry& entry : entries) entry = read_tensor_entry();
    check_types(entries);

    const uint64_t alignment = alignment_of(metadata);
    const uint64_t data_start = round_up(position_, alignment);
    std::vector<StoredTensor> tensors;
    for (auto& [name, shape, type, offset] : entries) {
      if (offset % alignment != 0) file_.fail_corrupt(fmt::format("tensor {} is misaligned", excerpt(name)));
      tensors.push_back(file_.tensor(std::move(name), type, shape, data_start, offset));
    }
    return tensors;
  }

 private:
  std::string_view take(uint64_t size) {
    if (size > UINT32_MAX) file_.fail_corrupt(fmt::format("its header has a text of {} bytes", size));
    if (position_ + size > file_.content().size())
      file_.fail_cut_short("a part of its header", position_ + size);
    position_ += size;
    return file_.content().substr(position_ - size, size);
  }

  template <typename T>
  T read_number() {
    T value{};
    take(sizeof(T)).copy(reinterpret_cast<char*>(&value), sizeof(T));
    return value;
  }

  std::string read_string() { return std::string(take(read_number<uint64_t>())); }

  uint64_t read_count(uint64_t limit, std::string_view things) {
    const auto count = read_number<uint64_t>();
    if (count > limit)
      file_.fail_corrupt(fmt::format("its header lists {} {}, over the limit of {}", count, things, limit));
    return count;
  }

  void check_signature() {
    if (take(4) != "GGUF") {
      fail("{} is not a GGUF file: it starts with \"{}\". {}", file_.name(),
           excerpt(file_.content().substr(0, 16)),
           file_.name().ends_with(".gguf")
               ? "Download it again."
               : "Give a GGUF file, a safetensors folder or a Hugging Face repo id (org/name).");
    }
    const auto version = read_number<uint32_t>();
    if (version == 2 << 24 || version == 3 << 24)
      fail("{} is a big-endian GGUF file. Use the little-endian one.", file_.name());
    if (version != 2 && version != 3) {
      fail("{} is GGUF version {}, and Stoker reads versions 2 and 3. Use another file of this model.",
           file_.name(), version);
    }
  }

  nlohmann::json read_metadata(uint64_t key_count) {
    nlohmann::json metadata = nlohmann::json::object();
    for (uint64_t i = 0; i < key_count; ++i) {
      const std::string key = read_string();
      if (metadata.contains(key)) file_.fail_corrupt(fmt::format("key {} appears twice", excerpt(key)));
      metadata[key] = read_value(read_number<GgufValueType>(), 0);
    }
    return metadata;
  }

  nlohmann::json read_value(GgufValueType type, int depth) {
    using enum GgufValueType;
    // clang-format off
    switch (type) {
      case kUint8: return read_number<uint8_t>();
      case kInt8: return read_number<int8_t>();
      case kUint16: return read_number<uint16_t>();
      case kInt16: return read_number<int16_t>();
      case kUint32: return read_number<uint32_t>();
      case kInt32: return read_number<int32_t>();
      case kUint64: return read_number<uint64_t>();
      case kInt64: return read_number<int64_t>();
      case kFloat32: return read_number<float>();
      case kFloat64: return read_number<double>();
      case kBool: return read_number<uint8_t>() != 0;
      case kString: return read_string();
      case kArray: return read_array(depth + 1);
    }
    // clang-format on
    file_.fail_corrupt(fmt::format("its header has a value of unknown type {}", static_cast<uint32_t>(type)));
  }

  nlohmann::json read_array(int depth) {
    if (depth > kMaxGgufArrayDepth) file_.fail_corrupt("its header nests arrays too deeply");
    const auto type = read_number<GgufValueType>();
    const uint64_t count = read_count(values_left_, "more values");
    values_left_ -= count;
    nlohmann::json::array_t items;
    items.reserve(std::min(count, file_.content().size() - position_));
    for (uint64_t i = 0; i < count; ++i) items.push_back(read_value(type, depth));
    return items;
  }

  GgufTensorEntry read_tensor_entry() {
    std::string name = read_string();
    const auto dimensions = read_number<uint32_t>();
    if (dimensions > kMaxGgufDimensions)
      file_.fail_corrupt(fmt::format("tensor {} has {} dimensions", excerpt(name), dimensions));
    std::vector<uint64_t> shape(dimensions);
    std::generate(shape.rbegin(), shape.rend(), [&] { return read_number<uint64_t>(); });  // Innermost first.
    const auto type = read_number<DType>();
    return {std::move(name), std::move(shape), type, read_number<uint64_t>()};
  }

  // Forks of llama.cpp add types, and some give a known id to blocks of another size. Such a file is not
  // damaged, though its tensors seem to overlap.
  void check_types(const std::vector<GgufTensorEntry>& entries) const {
    for (size_t i = 0; i < entries.size(); ++i) {
      const GgufTensorEntry& entry = entries[i];
      const auto id = static_cast<uint32_t>(entry.type);
      if (find_dtype(id) == nullptr) refuse_type(entry, fmt::format("type {}", id));
      const bool has_successor = i + 1 < entries.size() && entries[i + 1].offset > entry.offset;
      const bool may_be_variant = !is_supported(entry.type) || entry.type >= DType::kMXFP4;
      if (may_be_variant && has_successor && bytes_of(entry) > entries[i + 1].offset - entry.offset) {
        refuse_type(entry, fmt::format("a variant of {}", info(entry.type).name));
      }
    }
  }

  // A float, since nothing has checked the shape yet.
  static double bytes_of(const GgufTensorEntry& entry) {
    const double count = std::accumulate(entry.shape.begin(), entry.shape.end(), 1.0, std::multiplies{});
    return count / info(entry.type).block_length * info(entry.type).block_bytes;
  }

  [[noreturn]] void refuse_type(const GgufTensorEntry& entry, std::string_view type) const {
    throw UnknownTensorType(fmt::format(
        "{} stores tensor {} as {}, which Stoker does not know. Use another quantisation, such as Q4_K_M or "
        "Q8_0.",
        file_.name(), excerpt(entry.name), type));
  }

  uint64_t alignment_of(const nlohmann::json& metadata) const {
    const auto given = metadata.find("general.alignment");
    if (given == metadata.end()) return 32;
    const uint64_t alignment = given->is_number_integer() ? given->get<uint64_t>() : 0;
    if (alignment == 0 || alignment % 8 != 0 || alignment > UINT32_MAX)
      file_.fail_corrupt("general.alignment is not a multiple of 8");
    return alignment;
  }

  const ModelFile& file_;
  uint64_t position_ = 0;
  uint64_t values_left_ = kMaxGgufValues;
};

}  // namespace

std::vector<StoredTensor> read_gguf(const ModelFile& file, nlohmann::json& metadata) {
  return GgufReader(file).read(metadata);
}

}  // namespace stoker
