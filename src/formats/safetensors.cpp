#include "formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <set>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json_object.h"

namespace stoker {
namespace {

constexpr uint64_t kMaxSafetensorsHeader = 100'000'000;  // The format's own limit.

bool is_size_list(const nlohmann::json& value) {
  return value.is_array() && std::ranges::all_of(value, &nlohmann::json::is_number_unsigned);
}

DType type_named(const std::string& type_name, const std::string& tensor, const ModelFile& file) {
  for (const DType type : {DType::kBF16, DType::kF16, DType::kF32, DType::kF8E4M3, DType::kF8E8M0, DType::kU8,
                           DType::kI8, DType::kI32, DType::kI64}) {
    if (info(type).name == type_name) return type;
  }
  throw UnknownTensorType(fmt::format(
      "{} stores tensor {} as {}, which Stoker does not read. Use another quantisation of the model.",
      file.name(), excerpt(tensor), excerpt(type_name)));
}

StoredTensor read_safetensors_entry(const ModelFile& file, uint64_t data_start, const std::string& name,
                                    nlohmann::json& entry) {
  if (!entry.is_object() || !entry["dtype"].is_string() || !is_size_list(entry["shape"]) ||
      !is_size_list(entry["data_offsets"]) || entry["data_offsets"].size() != 2) {
    file.fail_corrupt(fmt::format("tensor {} lacks a valid dtype, shape or data_offsets", excerpt(name)));
  }
  const auto [begin, end] = entry["data_offsets"].get<std::pair<uint64_t, uint64_t>>();
  StoredTensor tensor = file.tensor(name, type_named(entry["dtype"], name, file),
                                    entry["shape"].get<std::vector<uint64_t>>(), data_start, begin);
  if (begin + tensor.bytes.size() != end) {
    file.fail_corrupt(fmt::format("the data_offsets of tensor {} do not match its shape", excerpt(name)));
  }
  return tensor;
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const ModelFile& file) {
  const std::string_view content = file.content();
  uint64_t header_size = 0;
  if (content.size() < sizeof(header_size))
    file.fail_cut_short("the length of its header", sizeof(header_size));
  std::memcpy(&header_size, content.data(), sizeof(header_size));
  if (header_size > kMaxSafetensorsHeader) {
    fail("{} is not a safetensors file: it starts with \"{}\". Download it again.", file.name(),
         excerpt(content.substr(0, 16)));
  }
  const uint64_t data_start = sizeof(header_size) + header_size;
  if (data_start > content.size()) file.fail_cut_short("its header", data_start);

  nlohmann::json header =
      parse_json_object(content.substr(sizeof(header_size), header_size), "the header of " + file.name());
  header.erase("__metadata__");
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.items()) {
    // Older encoders carry the integers 0, 1, 2 and so on under this name. They are no weights.
    if (name.ends_with("embeddings.position_ids")) continue;
    tensors.push_back(read_safetensors_entry(file, data_start, name, entry));
  }
  return tensors;
}

std::vector<std::string> read_safetensors_index(const ModelFile& index) {
  nlohmann::json content = parse_json_object(index.content(), index.name());
  const nlohmann::json& weight_map = content["weight_map"];
  if (!weight_map.is_object() || weight_map.empty() ||
      !std::ranges::all_of(weight_map, &nlohmann::json::is_string)) {
    index.fail_corrupt("it has no weight_map from tensors to file names");
  }
  const std::set<std::string> shards(weight_map.begin(), weight_map.end());
  for (const std::string& shard : shards) {
    if (shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos ||
        !shard.ends_with(".safetensors")) {
      fail(
          "{} lists \"{}\", which is not a safetensors file in its own folder. Use a model whose shards are.",
          index.name(), excerpt(shard));
    }
  }
  return {shards.begin(), shards.end()};
}

}  // namespace stoker
