// The subcommands that manage downloaded models: pull, list and rm.

#include "hub/downloads.h"

#include <algorithm>

#include "base/secrets.h"
#include "cli/command.h"
#include "cli/speculation_flags.h"
#include "cli/vision_flags.h"
#include "hub/resolve.h"
#include "hub/selection.h"

namespace stoker::cli {
namespace {

void declare_repo_ids(Options& options, std::vector<std::string>& models, std::string help) {
  options.add({.names = "MODEL",
               .value_name = "NAME",
               .help = std::move(help),
               .set = [&models](const std::string& model) { models.push_back(model); },
               .required = true,
               .repeated = true});
}

class PullCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_repo_ids(options, models_, "One or more Hugging Face repo ids: org/name[@REVISION][:Q4_K_M]");
  }

  int run() override {
    for (const std::string& model : models_) {
      if (!HubName::parse(model) || std::filesystem::exists(model))
        throw UsageError(fmt::format("{} is a path, not a repo id such as org/name.", mask_secrets(model)));
    }
    for (const std::string& model : models_) pull(model);
    return 0;
  }

 private:
  static void pull(const std::string& model) {
    const std::filesystem::path path =
        resolve_model(model, [](const Checkpoint& headers) { read_model_spec(headers); });
    const Checkpoint checkpoint(path);
    ModelSpec spec = read_model_spec(checkpoint);
    SpeculationFlags().settle_draft_head(model, SpeculationFlags::Reading::kWeights, spec);
    VisionFlags().settle_encoder(model, /*needs_weights=*/true, spec);
    uint64_t bytes = 0;
    for (const StoredTensor& tensor : checkpoint.tensors()) bytes += tensor.file_bytes();
    fmt::print("{} is downloaded, with {} of weights: {}\n", model, format_size(bytes), path.string());
  }

  std::vector<std::string> models_;
};

class ListCommand final : public Command {
 public:
  void declare(Options& /*options*/) override {}

  int run() override {
    const std::vector<Download> downloads = list_downloads();
    if (downloads.empty()) {
      fmt::print("No model has been downloaded. `stoker pull org/name` gets one.\n");
      return 0;
    }
    size_t width = 0;
    for (const Download& download : downloads) width = std::max(width, download.name.size());
    fmt::print("{:{}}  {:>10}\n", "MODEL", width, "SIZE");
    for (const Download& download : downloads) {
      fmt::print("{:{}}  {:>10}{}\n", download.name, width, format_size(download.bytes),
                 download.is_complete() ? "" : "  incomplete");
    }
    return 0;
  }
};

class RemoveCommand final : public Command {
 public:
  void declare(Options& options) override {
    declare_repo_ids(options, models_, "One or more names from `stoker list`");
  }

  int run() override {
    std::vector<Download> downloads;  // All are found first, so that a typing error removes nothing.
    for (const std::string& model : models_) {
      Download download = find_download(model);
      if (std::ranges::count(downloads, download.files, &Download::files) == 0)
        downloads.push_back(std::move(download));
    }
    for (const Download& download : downloads) {
      const uint64_t freed = remove_download(download);
      fmt::print("Removed {}{}, which freed {}.\n",
                 download.is_complete() ? "" : "the incomplete download of ", download.name,
                 format_size(freed));
      if (freed >= download.bytes) continue;
      fmt::print("The other {} are shared. `hf cache prune` frees what no download uses any more.\n",
                 format_size(download.bytes - freed));
    }
    return 0;
  }

 private:
  std::vector<std::string> models_;
};

const Registration<PullCommand> kPull({.name = "pull",
                                       .summary = "Download models from Hugging Face",
                                       .example = "stoker pull HuggingFaceTB/SmolLM2-135M-Instruct"});
const Registration<ListCommand> kList({.name = "list",
                                       .summary = "Show the downloaded models and their sizes",
                                       .example = "stoker list"});
const Registration<RemoveCommand> kRemove({.name = "rm",
                                           .summary = "Remove downloaded models",
                                           .example = "stoker rm org/name:Q4_K_M"});

}  // namespace
}  // namespace stoker::cli
