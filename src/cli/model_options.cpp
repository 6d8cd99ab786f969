#include "cli/model_options.h"

#include <algorithm>
#include <filesystem>
#include <future>
#include <iterator>
#include <numeric>

#include "base/error.h"
#include "base/log.h"
#include "base/text_lists.h"
#include "cli/command.h"
#include "device/cuda/cuda.h"
#include "host/bandwidth.h"
#include "host/gpus.h"
#include "host/resources.h"
#include "hub/resolve.h"
#include "hub/selection.h"
#include "models/fp8_rounding.h"
#include "plan/footprint.h"
#include "plan/limits.h"
#include "plan/load_guard.h"

namespace stoker::cli {
namespace {

// In the order of log::Level.
std::vector<std::string> log_levels() { return {"debug", "info", "warning", "error"}; }

// A size that no card here has room for cannot be a budget for `serve`, so it is the size of some card.
bool sizes_are_whole_cards(const ModelOptions& options, std::span<const Gpu> cards) {
  constexpr uint64_t kDriverReserveBytes = 256 * kMiB;  // The least of a card that is never free.
  const size_t sizes = options.plan.gpu_memory.size();
  return (sizes == 1 || sizes == cards.size()) && std::ranges::any_of(cards, [](const Gpu& card) {
           return card.free_bytes + kDriverReserveBytes > card.total_bytes;
         });
}

// Asks the driver, since a CUDA context is slow to make and takes memory from a server that is running.
std::vector<Gpu> cards_to_plan_for(const ModelOptions& options, const std::vector<int>& ordinals) {
  if (ordinals.empty()) return {};
  const std::vector<Gpu> listed = GpuMonitor().read_cards();
  const std::vector<uint64_t>& budgets = options.plan.gpu_memory;
  if (budgets.empty()) {
    const auto obstacle = listed.empty() ? "NVIDIA's driver lists no card" : why_no_cuda(ordinals.front());
    if (obstacle && options.device.is_automatic) return {};
    if (obstacle) fail("cannot use a GPU: {}. To plan for another machine's, give --gpu-memory.", *obstacle);
  }
  std::vector<Gpu> cards;
  for (const int ordinal : ordinals) {
    const bool is_listed = ordinal < std::ssize(listed);
    if (budgets.empty() && !is_listed) {
      fail(
          "--device names cuda:{}, but the last card is cuda:{}. To plan for another machine, give "
          "--gpu-memory.",
          ordinal, listed.size() - 1);
    }
    const uint64_t budget = budgets.empty() ? 0 : budgets[std::min(cards.size(), budgets.size() - 1)];
    cards.push_back(is_listed && budget <= listed[ordinal].total_bytes ? listed[ordinal] : Gpu{});
    if (!budgets.empty()) cards.back().free_bytes = budget;
  }
  return cards;
}

std::string at_revision(const std::string& model, const std::string& revision) {
  const std::optional<HubName> name = std::filesystem::exists(model) ? std::nullopt : HubName::parse(model);
  if (!name) fail("{} is a path, and only a model on the hub has revisions.", model);
  return fmt::format("{}@{}{}{}", name->repository, revision, name->variant.empty() ? "" : ":",
                     name->variant);
}

// In llama-server and vLLM, "auto" and -1 leave a count to the program.
std::optional<int> parse_count_or_auto(const std::string& text, int lowest, int highest) {
  if (lower_case(text) == "auto" || text == "-1") return std::nullopt;
  return static_cast<int>(integer_between(lowest, highest)(text));
}

// The template is read only beside the weights, and `plan` never reads it.
void require_template_file(const std::string& file_or_text) {
  std::error_code ignored;
  if (file_or_text.empty() || file_or_text.find('{') != std::string::npos ||
      std::filesystem::exists(file_or_text, ignored))
    return;
  fail(
      "--chat-template: cannot read {}. Give a Jinja file or Jinja text, or leave the flag out to use the "
      "model's own. Stoker has no built-in templates such as chatml.",
      file_or_text);
}

std::optional<int> parse_gpu_layers(const std::string& text) {
  constexpr int kEveryLayer = 1 << 30;
  return text == "all" || text == "-2" ? kEveryLayer : parse_count_or_auto(text, 0, kEveryLayer);
}

// llama-server writes "none" and "CUDA0,CUDA1".
DeviceChoice parse_devices(const std::string& text) {
  std::string list = lower_case(text);
  for (size_t at = 0; (at = list.find("cuda", at)) != std::string::npos;) {
    at += std::string_view("cuda").size();
    if (at < list.size() && list[at] != ':') list.insert(at, ":");
  }
  return DeviceChoice::parse(list == "none" ? "cpu" : list);
}

// llama-server also has "row", an older way to split tensors, and "none".
std::optional<SplitMode> parse_split_mode(const std::string& text) {
  if (text == "layer" || text == "none") return SplitMode::kLayer;
  if (text == "tensor" || text == "row") return SplitMode::kTensor;
  if (text != "auto") fail("'{}' is not one of auto, layer, tensor.", text);
  return std::nullopt;
}

// Opens the cards while the model's headers are still being read, and more if it turns out to need them.
class DeviceOpener {
 public:
  DeviceOpener(const ModelOptions& options, const PlanOptions& plan) : options_(options), plan_(plan) {
    coming_ = std::async(std::launch::async, [this] {
      // Before any is opened, which takes some of its memory.
      if (options_.device.may_grow(plan_)) listed_ = GpuMonitor().read_cards();
      return Devices::open(choice_, options_.threads);
    });
  }

  Devices& devices_for(const ModelSpec& spec) {
    if (coming_.valid()) devices_ = coming_.get();
    const DeviceChoice needed = options_.device.grown_for(spec, listed_, options_.threads, plan_);
    if (needed.cards != choice_.cards) {
      devices_ = {};
      devices_ = Devices::open(choice_ = needed, options_.threads);
    }
    return devices_;
  }

 private:
  const ModelOptions& options_;
  const PlanOptions& plan_;
  DeviceChoice choice_ = options_.device;
  std::vector<Gpu> listed_;
  Devices devices_;
  std::future<Devices> coming_;  // Last, since its task uses the others.
};

// Takes llama-server's names too.
std::optional<LoadMode> parse_load_mode(const std::string& text) {
  if (text == "mmap") return LoadMode::kMmap;
  if (text == "read" || text == "none" || text == "dio") return LoadMode::kRead;
  if (text == "mlock" || text == "mmap+mlock") return LoadMode::kMlock;
  if (text != "auto") fail("'{}' is not one of auto, mmap, read, mlock.", text);
  return std::nullopt;
}

}  // namespace

ModelFiles files_of(const ServedModel& model) {
  ModelFiles files = model.checkpoint->files();
  if (model.draft_head_file) std::ranges::copy(model.draft_head_file->files(), std::back_inserter(files));
  if (model.mmproj_file) std::ranges::copy(model.mmproj_file->files(), std::back_inserter(files));
  return files;
}

void check_before_download(const Checkpoint& headers, const Devices& devices, const ModelOptions& options) {
  const Checkpoint overridden = headers.with_overrides(options.overrides);
  const ModelSpec spec = options.read_spec(overridden);
  PlanOptions least = options.whole_plan();
  least.speculation = {};  // A draft head may yet come in a file of its own.
  throw_if_refused(plan_on(devices, spec, least).report);
  const Tokenizer tokenizer(headers);
  if (options.text.uses_generation_config) read_generation_defaults(headers);
}

uint64_t parse_memory_size(const std::string& text) {
  const uint64_t bytes = parse_size(text);
  if (bytes == 0 || bytes >= kMiB || text.find_first_not_of("0123456789.") != std::string::npos) return bytes;
  fail("'{0}' would be {0} bytes. Did you mean {0}{1}?", text, bytes < kKiB ? "GiB" : "MiB");
}

std::vector<uint64_t> parse_memory_sizes(const std::string& text) {
  std::vector<uint64_t> sizes;
  for (const std::string_view size : split_at_commas(text))
    sizes.push_back(parse_memory_size(std::string(size)));
  return sizes;
}

void declare_load_guard(Options& options, bool& enforced) {
  const auto set = [&enforced](const std::string& value) { enforced = parse_boolean(value); };
  options.add({"--load-guard", "on|off", "off turns the refusal of a load past 90 % of RAM into a warning",
               set, "on", "LOAD_GUARD"});
}

void ModelOptions::declare(Options& options) {
  options
      .text("MODEL", "MODEL", model,
            "A GGUF file, a safetensors folder, or a Hugging Face repo id: org/name[:Q4_K_M]")
      .required = true;
  declare_settings(options);
}

void ModelOptions::declare_settings(Options& options) {
  options.begin_topic("Model");
  options.add({"--revision", "NAME", "A branch, tag or commit of a model on the hub [default: main]",
               [this](const std::string& revision) { model = at_revision(model, revision); }});
  options.add({"--hf-overrides", "JSON",
               R"(Settings in place of the model's own, such as {"indexer_budget": 1024})",
               [this](const std::string& json) {
                 check_overrides(json);
                 overrides = json;
               }});
  options.choice("--quantization", {"auto", "fp8"}, quantization,
                 "fp8 rounds an unquantised model to 8 bits while it loads");
  declare_devices(options);
  declare_placement(options);
  declare_sizes(options);
  cache.declare(options);
  speculation.declare(options);
  vision.declare(options);
  start.declare(options);
  options.begin_topic("Chat template and replies");
  options.text("--chat-template", "FILE", text.chat_template,
               "A Jinja file, or Jinja text, in place of the model's own");
  // Checked at once, so that a typing error does not wait for a download.
  options.add({"--tool-call-parser", "NAME",
               "How the model writes tool calls [default: by its chat template]",
               [this](const std::string& name) {
                 recognise_reply_format("", {.tool_calls = name});
                 text.tool_call_parser = name;
               }});
  options.add({"--reasoning-parser", "NAME",
               "How the model marks its thinking [default: by its chat template]",
               [this](const std::string& name) {
                 recognise_reply_format("", {.reasoning = name});
                 text.reasoning_parser = name;
               }});
  options.add({"--generation-config", "auto|none", "none ignores the sampling defaults that the model brings",
               [this](const std::string& value) {
                 if (value != "auto" && value != "none" && value != "vllm")
                   fail("'{}' is neither auto nor none.", value);
                 text.uses_generation_config = value == "auto";
               },
               "auto"});
  options.begin_topic(kGeneralTopic);
  options.choice("--log-level", log_levels(), log_level, "What reaches standard error");
}

void ModelOptions::declare_devices(Options& options) {
  options.begin_topic("Devices");
  options.add(
      {"--device", "DEVICE",
       "auto (the GPUs that the model needs, if there are any), cpu, cuda, cuda:N, or several: cuda:0,cuda:1",
       [this](const std::string& value) {
         device = parse_devices(value);
         count_cards();
       },
       "auto"});
  options.add({"--tensor-parallel-size", "N",
               "Split every layer over the first N cards, unless --device names them",
               [this](const std::string& value) {
                 tensor_parallel_size = static_cast<int>(integer_between(1, 16)(value));
                 count_cards();
               }});
  options.add({"--split-mode", "auto|layer|tensor",
               "How several cards share a model; auto takes the faster way",
               [this](const std::string& value) {
                 plan.split_mode = parse_split_mode(value);
                 if (value == "none") tensor_parallel_size = 1;
                 count_cards();
               },
               "auto"});
  options.toggle("--deterministic", plan.deterministic,
                 "The same reply to the same request on a GPU, whatever else runs or is cached. Slower");
  options.add(
      {"--threads", "N", "CPU threads [default: the physical cores that may be used]",
       [this](const std::string& value) { threads = parse_count_or_auto(value, 1, 4096).value_or(0); }});
}

void ModelOptions::count_cards() {
  const size_t count = std::max<size_t>(plan.gpu_memory.size(), tensor_parallel_size);
  if (!device.is_automatic || count == 0) return;
  device.is_counted = true;
  device.cards.resize(count);
  std::iota(device.cards.begin(), device.cards.end(), 0);
}

void ModelOptions::declare_placement(Options& options) {
  const auto add_budgets = [this](const std::string& list) {
    for (const uint64_t bytes : parse_memory_sizes(list)) plan.gpu_memory.push_back(bytes);
    count_cards();
  };
  options.add({.names = "--gpu-memory",
               .value_name = "SIZE[,SIZE]",
               .help = "All that Stoker may hold on each card; several sizes mean several cards [default: "
                       "what is free, less a tenth or 1 GiB]",
               .set = add_budgets,
               .repeated = true});
  options.add({"--n-gpu-layers", "N",
               "Run the last N layers on the GPU and the others on the CPU [default: as many as fit]",
               [this](const std::string& value) { plan.n_gpu_layers = parse_gpu_layers(value); }});
  options.optional("--n-cpu-moe", "N", plan.n_cpu_moe, integer_between(0, 1 << 30),
                   "Keep the experts of the first N layers in RAM [default: those that do not fit]");
  options.toggle("--cpu-moe", plan.cpu_moe, "Keep all experts in RAM");
  options.add({"--load-mode", "auto|mmap|read|mlock",
               "How weights get into RAM; auto maps the file where reading it would pass 80 % of RAM",
               [this](const std::string& value) { plan.load_mode = parse_load_mode(value); }, "auto"});
}

void ModelOptions::declare_sizes(Options& options) {
  options.begin_topic("Context, batching and memory");
  options.add(
      {"--max-model-len", "N", "Tokens of prompt and reply together [default: the model's, or what fits]",
       [this](const std::string& value) { plan.max_model_len = parse_count_or_auto(value, 2, 1 << 30); }});
  options.optional("--max-num-seqs", "N", plan.max_num_seqs, integer_between(1, kMostSequences),
                   "Sequences that run at once [default: by device]");
  options.optional("--max-num-batched-tokens", "N", plan.max_num_batched_tokens,
                   integer_between(1, kMostStepTokens), "Tokens in one step [default: by device]");
  options.optional("--kv-cache-memory-bytes", "SIZE", plan.kv_cache_memory_bytes, parse_size,
                   "The KV pool, such as 8GiB [default: the GPU's free memory, or up to a quarter of RAM]");
  options.optional("--state-snapshots", "N", plan.state_snapshots, integer_between(2, 1 << 14),
                   "Recurrent states of a hybrid model, beyond one for each sequence [default: by memory]");
  options.optional("--ram", "SIZE", plan.ram, parse_memory_size,
                   "The RAM to plan with [default: the host's, or the cgroup's limit if that is less]");
  declare_load_guard(options, plan.load_guard);
}

void ModelOptions::apply_log_level() const {
  const std::vector<std::string> levels = log_levels();
  log::set_level(static_cast<log::Level>(std::ranges::find(levels, log_level) - levels.begin()));
}

ModelSpec ModelOptions::read_spec(const Checkpoint& checkpoint) const {
  ModelSpec spec = read_model_spec(checkpoint);
  if (quantization == "fp8") round_to_fp8(spec);
  return spec;
}

PlanOptions ModelOptions::whole_plan() const {
  PlanOptions whole = cache.added_to(plan);
  if (tensor_parallel_size > 0 && !whole.split_mode)
    whole.split_mode = tensor_parallel_size > 1 ? SplitMode::kTensor : SplitMode::kLayer;
  // Weights that stayed in the file would be rounded again for every token.
  if (quantization == "fp8" && plan.load_mode == LoadMode::kMmap)
    throw UsageError(
        "--quantization fp8 makes new weights, so they cannot stay in the file. Leave out --load-mode mmap.");
  if (quantization == "fp8") whole.load_mode = plan.load_mode.value_or(LoadMode::kRead);
  whole.progressive = start.is_progressive();
  whole.speculation = speculation.checked();
  whole.vision = vision.checked();
  return whole;
}

PlanPreview::PlanPreview(const ModelOptions& options)
    : checkpoint_(open_headers(options.model).with_overrides(options.overrides)),
      spec_(options.read_spec(checkpoint_)),
      draft_head_file_(
          options.speculation.settle_draft_head(options.model, SpeculationFlags::Reading::kHeaders, spec_)),
      mmproj_file_(options.vision.settle_encoder(options.model, /*needs_weights=*/false, spec_)),
      machine_{.ram_bytes = read_ram().total},
      threads_(options.threads),
      options_(options.whole_plan()) {
  const DeviceChoice choice =
      options.device.may_grow(options_)
          ? options.device.grown_for(spec_, GpuMonitor().read_cards(), threads_, options_)
          : options.device;
  cards_ = cards_to_plan_for(options, choice.cards);
  for (size_t i = 0; i < cards_.size(); ++i) {
    machine_.gpus.push_back(choice.describe(choice.cards[i], cards_[i]));
    if (!options.plan.gpu_memory.empty()) machine_.gpus.back().free_bytes = cards_[i].free_bytes;
  }
  if (sizes_are_whole_cards(options, cards_)) options_.gpu_memory.clear();  // They keep the usual margin.
}

Plan PlanPreview::plan(const PlanOptions& options) const {
  const std::vector<const DeviceSizes*> sizes(cards_.size(), &cuda_sizes());
  return plan_model(spec_, machine_, sizes, threads_, options);
}

Plan preview_plan(const ModelOptions& options) {
  require_template_file(options.text.chat_template);
  const PlanPreview preview(options);
  const std::vector<Gpu>& cards = preview.cards();
  Plan plan = preview.plan(preview.options());
  if (!cards.empty() && why_no_cuda(options.device.cards.front()))
    plan.report.note("No GPU can be used here, so the sizes on it are estimates.");
  if (!plan.report.decode) return plan;

  DecodeCeiling& decode = *plan.report.decode;
  if (decode.ram.bytes_per_token > 0 && !options.plan.ram) {
    decode.ram.bytes_per_second = measure_ram_bandwidth(usable_threads());
  }
  if (cards.empty()) return plan;
  decode.gpus.bytes_per_second = std::ranges::max(cards, {}, &Gpu::bytes_per_second).bytes_per_second;
  return plan;
}

std::unique_ptr<ServedModel> open_model(const ModelOptions& options,
                                        const std::function<void(const Checkpoint&)>& check_first) {
  require_template_file(options.text.chat_template);
  auto model = std::make_unique<ServedModel>();
  model->name = options.name();
  model->checkpoint = std::make_unique<const Checkpoint>(
      Checkpoint(resolve_model(options.model, check_first)).with_overrides(options.overrides));
  model->spec = options.read_spec(*model->checkpoint);
  model->draft_head_file =
      options.speculation.settle_draft_head(options.model, SpeculationFlags::Reading::kWeights, model->spec);
  model->mmproj_file = options.vision.settle_encoder(options.model, /*needs_weights=*/true, model->spec);
  return model;
}

void start_engine(ServedModel& model, const ModelOptions& options, PlanOptions plan_options,
                  const std::function<Devices(PlanOptions&)>& take_devices, Start& start,
                  EngineOptions engine_options) {
  const StartOptions start_options =
      start.begin_reading(files_of(model), model.spec,
                          options.start.late_layers(*model.checkpoint, model.spec), options.start.bandwidth);
  plan_options.progressive = start_options.late_layers.has_value();
  start.end_phase("headers");

  auto text = std::async(std::launch::async, [&] {
    if (!model.text)
      model.text = std::make_unique<const ModelText>(*model.checkpoint, options.text, !model.spec.pooler);
  });
  Devices devices = take_devices(plan_options);
  start.end_phase("device");
  if (options.quantization == "fp8" && !model.spec.rounded_tensors)
    log::info("--quantization fp8 changes nothing, since the model is quantised already.");
  log::info("Loading {} ({}, {} layers).", options.model, model.spec.family, model.spec.layers.size());
  const auto open_disk = [&](const std::string& arithmetic_version) {
    return options.cache.open_disk(*model.checkpoint, model.spec, arithmetic_version);
  };
  LoadedModel loaded = load_model(model.spec, std::move(devices), plan_options, open_disk, start_options);
  text.get();
  start.end_phase("tokenizer");
  start.finish();
  engine_options.switches_stages_manually = options.start.is_manual;
  model.engine = std::make_unique<Engine>(std::move(loaded), std::move(engine_options));
}

std::unique_ptr<ServedModel> start_model(const ModelOptions& options, EngineOptions engine_options) {
  const PlanOptions plan_options = options.whole_plan();
  std::unique_ptr<ServedModel> model;  // Outlives `start`, which reads its files.
  Start start;
  DeviceOpener opener(options, plan_options);
  model = open_model(options, [&](const Checkpoint& headers) {
    check_before_download(headers, opener.devices_for(read_model_spec(headers)), options);
  });
  const auto take_devices = [&](PlanOptions& /*plan*/) { return std::move(opener.devices_for(model->spec)); };
  start_engine(*model, options, plan_options, take_devices, start, std::move(engine_options));
  return model;
}

}  // namespace stoker::cli
