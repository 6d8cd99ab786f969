#pragma once

#include <functional>
#include <memory>
#include <string>

#include "cli/cache_options.h"
#include "cli/options.h"
#include "cli/speculation_flags.h"
#include "cli/start.h"
#include "cli/vision_flags.h"
#include "generate/served_model.h"
#include "plan/devices.h"

namespace stoker::cli {

// Which model to run and how: what the subcommands that load one share.
struct ModelOptions {
  std::string model;
  std::string served_name;  // Empty for `model` itself.
  std::string alias;        // See OfferedModel.
  std::string overrides;    // Of the model's settings, as JSON. Empty for none.
  std::string quantization = "auto";
  DeviceChoice device;
  int threads = 0;               // As many as are usable.
  int tensor_parallel_size = 0;  // 0 unless given.
  PlanOptions plan;
  CacheOptions cache;
  SpeculationFlags speculation;
  VisionFlags vision;
  StartFlags start;
  TextOptions text;
  std::string log_level = "info";

  void declare(Options& options);
  const std::string& name() const { return served_name.empty() ? model : served_name; }
  void apply_log_level() const;
  ModelSpec read_spec(const Checkpoint& checkpoint) const;  // With --quantization applied. Throws Error.
  PlanOptions whole_plan() const;                           // `plan`, with what the other flags mean for it.

  // Parts of `declare`.
  void declare_settings(Options& options);  // All but MODEL.
  void declare_devices(Options& options);
  void declare_placement(Options& options);
  void declare_sizes(Options& options);

  void count_cards();  // By the flags that say how many, unless --device says which.
};

// Of RAM or of a card. A bare 12 is more likely a forgotten unit than 12 bytes, so it is an Error.
uint64_t parse_memory_size(const std::string& text);
std::vector<uint64_t> parse_memory_sizes(const std::string& text);  // "12GiB,8GiB"

void declare_load_guard(Options& options, bool& enforced);

// A model's headers and a machine to plan it for, which needs no GPU to be touched.
class PlanPreview {
 public:
  explicit PlanPreview(const ModelOptions& options);  // Throws Error.

  const ModelSpec& spec() const { return spec_; }
  const std::vector<Gpu>& cards() const { return cards_; }
  const PlanOptions& options() const { return options_; }
  Plan plan(const PlanOptions& options) const;

 private:
  Checkpoint checkpoint_;
  ModelSpec spec_;
  std::unique_ptr<const Checkpoint> draft_head_file_;
  std::unique_ptr<const Checkpoint> mmproj_file_;
  std::vector<Gpu> cards_;
  Machine machine_;
  int threads_;
  PlanOptions options_;
};

// What `start_model` would decide, from headers alone and without touching a GPU. With a size of RAM or of
// GPU memory given, it plans for another machine. Throws Error.
Plan preview_plan(const ModelOptions& options);

// Downloads the model if need be, loads it and starts its engine. Logs the plan. Throws Error.
std::unique_ptr<ServedModel> start_model(const ModelOptions& options, EngineOptions engine_options);

// The parts of `start_model`, for models that are loaded later, or more than once. All throw Error.

// All that would refuse the model later, and needs no weights.
void check_before_download(const Checkpoint& headers, const Devices& devices, const ModelOptions& options);

// Downloads the model if need be, and reads its headers. The result has neither text nor an engine.
std::unique_ptr<ServedModel> open_model(const ModelOptions& options,
                                        const std::function<void(const Checkpoint&)>& check_first);

ModelFiles files_of(const ServedModel& model);

// Loads an opened model. `take_devices` may adapt the plan's options to what it finds.
void start_engine(ServedModel& model, const ModelOptions& options, PlanOptions plan_options,
                  const std::function<Devices(PlanOptions&)>& take_devices, Start& start,
                  EngineOptions engine_options);

}  // namespace stoker::cli
