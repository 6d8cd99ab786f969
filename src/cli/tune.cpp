#include <algorithm>
#include <fstream>

#include "base/log.h"
#include "base/secrets.h"
#include "cli/command.h"
#include "cli/openai_key.h"
#include "formats/checkpoint.h"
#include "hub/cached_repository.h"
#include "hub/remote_repository.h"
#include "hub/resolve.h"
#include "hub/selection.h"
#include "models/spec.h"
#include "tools/tune/base_flags.h"
#include "tools/tune/file/sweep_file.h"
#include "tools/tune/files.h"
#include "tools/tune/prepare.h"
#include "tools/tune/secrets.h"
#include "tools/tune/tuner.h"

namespace stoker::cli {
namespace {

std::optional<std::string> fetch_hub_config(const HubName& name) {
  const HubEnvironment environment = HubEnvironment::read();
  const CachedRepository cache(environment.cache, name.repository, name.revision);
  for (const std::string& commit : cache.commits_of_revision()) {
    if (auto cached = tune::read_file(cache.snapshot(commit) / "config.json")) return cached;
  }
  if (environment.offline) return std::nullopt;
  try {
    std::string text;
    const RemoteRepository remote(environment, name.repository, name.revision);
    remote.download(remote.describe("config.json"), 0, kEndOfFile,
                    [&](std::string_view piece) { text += piece; });
    return text;
  } catch (const Error& error) {
    log::warning("{}", error.what());
    return std::nullopt;
  }
}

std::optional<std::string> find_model_config(const tune::Sweep& sweep) {
  if (std::ranges::none_of(sweep.variables,
                           [](const tune::Variable& variable) { return variable.from_config.has_value(); }))
    return std::nullopt;
  if (!sweep.model_config.empty()) {
    if (auto text = tune::read_file(sweep.model_config)) return text;
    fail("{}: {} cannot be read.", sweep.places.at("model_config"), sweep.model_config);
  }
  const std::filesystem::path model = sweep.model;
  if (is_regular_file(model) && model.extension() == ".gguf")
    return config_of_gguf(Checkpoint(model).metadata());
  if (exists(model))
    return tune::read_file((is_directory(model) ? model : model.parent_path()) / "config.json");
  const std::optional<HubName> name = HubName::parse(sweep.model);
  return name ? fetch_hub_config(*name) : std::nullopt;
}

std::string key_for_production(const tune::Sweep& sweep) {
  if (!sweep.api_key.empty()) return sweep.api_key;
  const std::string own_key = tune::key_set_by(sweep, sweep.base);
  return own_key.empty() ? openai_key_for(sweep.production->url) : own_key;
}

bool takes_local_model(const tune::Sweep& sweep) {
  return sweep.engine != tune::EngineKind::kCommand && sweep.engine != tune::EngineKind::kVllm;
}

void warn_of_missing_model(const tune::Sweep& sweep) {
  if (takes_local_model(sweep) && !std::filesystem::exists(sweep.model) && !HubName::parse(sweep.model))
    log::warning("There is no model {}.", mask_secrets(sweep.model));
}

// Such as a sweep file that an editor has saved as sweep.toml.txt.
void refuse_non_model(const tune::Sweep& sweep) {
  const std::filesystem::path model = sweep.model;
  if (!takes_local_model(sweep) || !is_regular_file(model) || model.extension() == ".gguf" ||
      model.extension() == ".safetensors")
    return;
  std::string magic(4, ' ');
  std::ifstream(model).read(magic.data(), std::ssize(magic));
  if (magic != "GGUF") fail("{} is no model. The name of a sweep file must end in .toml.", sweep.model);
}

class TuneCommand final : public Command {
 public:
  void declare(Options& options) override {
    options
        .text("MODEL_OR_SWEEP", "MODEL", subject_,
              "A model to tune with its engine's usual settings, or a sweep file NAME.toml. Flags after -- "
              "are the server's baseline")
        .required = true;
    options.begin_topic("What to tune");
    options.optional(
        "--engine", "stoker|llama-server|llama-bench|vllm", engine_,
        [](const std::string& name) { return tune::parse_name<tune::EngineKind>(name, tune::kEngineNames); },
        "What to tune [default: stoker]");
    options.optional(
        "--goal", "chat|agent|throughput|prefill|capacity", goal_,
        [](const std::string& name) { return tune::parse_name<tune::Goal>(name, tune::kGoalNames); },
        "What to tune for [default: chat; prefill for llama-bench]");
    options.optional("--budget", "TIME", budget_, parse_duration,
                     "How long the trials may take [default: 20m]");
    options.text("--model", "MODEL", model_, "In place of the sweep file's model");
    options.text("--program", "FILE", program_, "The engine's program [default: its name, in PATH]");
    options.begin_topic("The run");
    options.text("--out", "DIR", folder_, "For results and logs; the same one resumes [default: tune-NAME]");
    options.toggle("--fresh", run_.fresh, "Measure anew, and replace the results in that folder");
    options.toggle("--dry-run", dry_run_, "Print the trials and a time estimate, and start no server");
    options.begin_topic("Serving");
    options.toggle("--serve", run_.serve, "Leave the winner running");
    options.integer("--port", run_.port, 0, 65535,
                    "For --serve, without a production server; 0 takes a free one");
    options.text("--api-key", "KEY", api_key_, "Sent to the servers as a bearer token").is_key = true;
    options.take_words_after_dashes(base_flags_);
  }

  int run() override {
    tune::Sweep sweep = read_sweep();
    if (dry_run_) {
      warn_of_missing_model(sweep);
      tune::print_plan(sweep);
      return 0;
    }
    run_.folder = folder_.empty() ? default_folder(sweep) : folder_;
    // A download belongs neither in a trial's time nor in the production server's absence.
    if (takes_local_model(sweep)) {
      // Whether it fits is for the trials to find out, and other engines run other families.
      const std::filesystem::path path = sweep.engine == tune::EngineKind::kStoker
                                             ? resolve_model(sweep.model, read_model_spec)
                                             : resolve_model(sweep.model);
      if (!exists(path)) throw UsageError(fmt::format("There is no model {}.", path.string()));
      if (sweep.engine != tune::EngineKind::kStoker) sweep.model = path;
    }
    const int signal = tune::run_sweep(sweep, run_);
    return signal == 0 ? 0 : 128 + signal;
  }

 private:
  bool has_file() const { return lower_case(std::filesystem::path(subject_).extension()) == ".toml"; }

  tune::Sweep read_sweep() const try {
    tune::Sweep sweep = has_file() ? tune::read_sweep_file(subject_) : tune::Sweep{.model = subject_};
    if (budget_ && *budget_ <= Seconds(0)) fail("--budget must be above zero.");
    tune::add_base_flags(sweep, base_flags_);
    if (!model_.empty()) sweep.model = model_;
    if (!program_.empty()) {
      sweep.command.resize(std::max<size_t>(1, sweep.command.size()));
      sweep.command.front() = program_;
    }
    if (goal_) sweep.chosen_goal = goal_;
    sweep.engine = engine_.value_or(sweep.engine);
    sweep.budget = budget_.value_or(sweep.budget);
    sweep.api_key = api_key_;
    if (sweep.production) sweep.production->api_key = key_for_production(sweep);
    refuse_non_model(sweep);
    tune::prepare(sweep, find_model_config(sweep));
    return sweep;
  } catch (const Error& error) {
    throw UsageError(error.what());
  }

  std::string default_folder(const tune::Sweep& sweep) const {
    const std::filesystem::path path = subject_.substr(0, subject_.find_last_not_of('/') + 1);
    if (has_file()) return "tune-" + path.stem().string();
    return fmt::format(
        "tune-{}-{}-{}", (path.extension() == ".gguf" ? path.stem() : path.filename()).string(),
        tune::name_of(sweep.engine, tune::kEngineNames), tune::name_of(sweep.goal(), tune::kGoalNames));
  }

  std::string subject_;
  std::optional<tune::EngineKind> engine_;
  std::optional<tune::Goal> goal_;
  std::optional<Seconds> budget_;
  std::string model_;
  std::string program_;
  std::string folder_;
  std::string api_key_;
  std::vector<std::string> base_flags_;
  bool dry_run_ = false;
  tune::RunOptions run_;
};

const Registration<TuneCommand> kTune(
    {.name = "tune",
     .summary = "Find a server's best settings, and prove them",
     .example = "stoker tune model.gguf --goal throughput --budget 10m\n"
                "stoker tune model.gguf --engine llama-server --serve\n"
                "stoker tune model.gguf -- --max-model-len 32k --kv-cache-dtype q8\n"
                "stoker tune sweep.toml --dry-run"});

}  // namespace
}  // namespace stoker::cli
