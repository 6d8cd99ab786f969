#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

// Which files of a Hugging Face folder make up the model.
namespace stoker {

constexpr std::string_view kConfigFile = "config.json";
constexpr std::string_view kSafetensorsFile = "model.safetensors";
constexpr std::string_view kSafetensorsIndex = "model.safetensors.index.json";

// Beside config.json and the weights: the files that Stoker reads if they are there.
inline constexpr std::string_view kSideFiles[] = {"generation_config.json",
                                                  "tokenizer.json",
                                                  "tokenizer_config.json",
                                                  "special_tokens_map.json",
                                                  "chat_template.jinja",
                                                  "chat_template.json",
                                                  "additional_chat_templates/tool_use.jinja"};

// Those that say whether a model embeds or reranks, and how. Even a plan needs them. The last two are side
// files as well, and hold the length limit and a reranker's prompt.
inline constexpr std::string_view kPoolingFiles[] = {
    "modules.json",          "sentence_bert_config.json", "config_sentence_transformers.json",
    "1_Pooling/config.json", "1_LogitScore/config.json",  "artifact.metadata",
    "tokenizer_config.json", "chat_template.jinja"};

// Those that say how images are resized. A plan needs them too, but a model can do without.
inline constexpr std::string_view kProcessorFiles[] = {"preprocessor_config.json", "processor_config.json"};

// Throws Error if a file says that the weights beside it need something which Stoker does not implement, such
// as an adapter or a rotation. `owner` is the folder or repository that has these files. Settings of
// quantisation count only beside weights that are known to be plain floats.
void refuse_unsupported_side_files(std::string_view owner, const std::set<std::string>& files,
                                   bool are_weights_plain = false);

bool names_safetensors_index(std::string_view name);

// The safetensors file or shard index that transformers would load from a folder with these files.
// Throws Error if the config's transformers_weights names something else.
std::string default_weights_file(const nlohmann::json& config, const std::set<std::string>& files);

bool has_safetensors_model(const std::set<std::string>& files);

// Throws Error.
std::set<std::string> list_folder(const std::filesystem::path& folder);

// The safetensors files of the model that `weights` stands for, which is a shard index, one of the shards of
// an index, or a file that holds a whole model. Throws Error.
std::vector<std::string> find_shards(const std::filesystem::path& folder, const std::set<std::string>& files,
                                     const std::string& weights);

}  // namespace stoker
