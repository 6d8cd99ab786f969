#include "cli/model_options.h"

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/log.h"
#include "device/cpu/cpu.h"
#include "device/cuda/cuda.h"
#include "host/bandwidth.h"
#include "host/gpus.h"
#include "host/resources.h"
#include "hub/resolve.h"

namespace stoker::cli {
namespace {

// In the order of log::Level.
std::vector<std::string> log_levels() { return {"debug", "info", "warning", "error"}; }

// Asks the driver, since a CUDA context is slow to make and takes memory from a server that is running.
std::optional<Gpu> card_to_plan_for(const ModelOptions& options) {
  if (options.device == "cpu") return std::nullopt;
  const std::vector<Gpu> cards = GpuMonitor().read_cards();
  const std::optional<uint64_t>& budget = options.plan.gpu_memory;
  if (budget) {
    Gpu card = cards.empty() || *budget > cards.front().total_bytes ? Gpu{.name = "GPU"} : cards.front();
    card.free_bytes = *budget;
    return card;
  }
  const std::optional<std::string> obstacle = cards.empty() ? "NVIDIA's driver lists no card" : why_no_cuda();
  if (!obstacle) return cards.front();
  if (options.device == "auto") return std::nullopt;
  fail("cannot use a GPU: {}. To plan for another machine's, give --gpu-memory.", *obstacle);
}

}  // namespace

std::unique_ptr<Device> make_device(const ModelOptions& options) {
  if (options.device == "cuda") return make_cuda_device();
  if (options.device == "auto") {
    const std::optional<std::string> obstacle = why_no_cuda();
    if (!obstacle) return make_cuda_device();
    log::info("Running on the CPU. {}", *obstacle);
  }
  return make_cpu_device(options.threads);
}

void declare_load_guard(Options& options, bool& enforced) {
  const auto set = [&enforced](const std::string& value) {
    if (value != "on" && value != "off") fail("'{}' is neither on nor off.", value);
    enforced = value == "on";
  };
  options.add({"--load-guard", "on|off", "off turns the refusal of a load past 90 % of RAM into a warning",
               set, "on", "LOAD_GUARD"});
}

void ModelOptions::declare(Options& options) {
  options
      .text("MODEL", "MODEL", model, "A GGUF file, a Hugging Face folder, or a hub name: org/name[:Q4_K_M]")
      .required = true;
  options.choice("--device", {"auto", "cpu", "cuda"}, device,
                 "Where the model runs; auto takes a GPU if there is one");
  options.integer("--threads", threads, 1, 4096,
                  "CPU threads [default: the physical cores that may be used]");
  options.optional("--max-model-len", "N", plan.max_model_len, integer_between(2, 1 << 30),
                   "Tokens of prompt and reply together [default: the model's, or what fits]");
  options.optional("--max-num-seqs", "N", plan.max_num_seqs, integer_between(1, 1 << 16),
                   "Sequences that run at once [default: by device]");
  options.optional("--max-num-batched-tokens", "N", plan.max_num_batched_tokens, integer_between(1, 1 << 20),
                   "Tokens in one step [default: by device]");
  options.optional("--kv-cache-memory-bytes", "SIZE", plan.kv_cache_memory_bytes, parse_size,
                   "The KV pool, such as 8GiB [default: the GPU's free memory, or up to a quarter of RAM]");
  options.optional("--gpu-memory", "SIZE", plan.gpu_memory, parse_size,
                   "All that Stoker may hold on the GPU [default: what is free, less a tenth or 1 GiB]");
  options.optional("--ram", "SIZE", plan.ram, parse_size,
                   "The RAM to plan with [default: the host's, or the cgroup's limit if that is less]");
  declare_load_guard(options, plan.load_guard);
  cache.declare(options);
  start.declare(options);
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
  options.choice("--log-level", log_levels(), log_level, "What reaches standard error");
}

void ModelOptions::apply_log_level() const {
  const std::vector<std::string> levels = log_levels();
  log::set_level(static_cast<log::Level>(std::ranges::find(levels, log_level) - levels.begin()));
}

PlanOptions ModelOptions::whole_plan() const {
  PlanOptions whole = cache.added_to(plan);
  whole.progressive = start.is_progressive();
  return whole;
}

Plan preview_plan(const ModelOptions& options) {
  const Checkpoint checkpoint = open_headers(options.model);
  const ModelSpec spec = read_model_spec(checkpoint);
  Machine machine{.ram_bytes = read_ram().total};
  if (const std::optional<Gpu> card = card_to_plan_for(options)) {
    machine.gpu = {card->name, card->free_bytes, card->is_unified};
    Plan plan = plan_model(spec, cuda_sizes(), machine, options.whole_plan());
    plan.report.decode->bytes_per_second = card->bytes_per_second;
    if (why_no_cuda()) plan.report.note("No GPU can be used here, so the sizes on it are estimates.");
    return plan;
  }
  Plan plan = plan_model(spec, *make_cpu_device(options.threads), machine, options.whole_plan());
  if (!options.plan.ram) plan.report.decode->bytes_per_second = measure_ram_bandwidth(usable_threads());
  return plan;
}

std::unique_ptr<api::ServedModel> start_model(const ModelOptions& options, EngineOptions engine_options) {
  const PlanOptions plan_options = options.whole_plan();
  auto model = std::make_unique<api::ServedModel>();
  Start start;
  auto coming_device = std::async(std::launch::async, [&] { return make_device(options); });
  model->name = options.model;
  model->checkpoint = std::make_unique<const Checkpoint>(resolve_model(options.model));
  model->spec = read_model_spec(*model->checkpoint);
  const StartOptions start_options = start.begin_reading(
      *model->checkpoint, model->spec, options.start.late_layers(*model->checkpoint, model->spec),
      options.start.bandwidth);
  start.end_phase("headers");

  auto text = std::async(std::launch::async, [&] {
    return std::make_unique<const api::ModelText>(*model->checkpoint, options.text);
  });
  std::unique_ptr<Device> device = coming_device.get();
  start.end_phase("device");
  log::info("Loading {} ({}, {} layers) on {}.", options.model, model->spec.family, model->spec.layers.size(),
            device->description());
  std::optional<DiskOptions> disk = options.cache.open_disk(*model->checkpoint, model->spec, *device);
  LoadedModel loaded =
      load_model(model->spec, std::move(device), plan_options, std::move(disk), start_options);
  model->text = text.get();
  start.end_phase("tokenizer");
  start.finish();
  engine_options.switches_stages_manually = options.start.is_manual;
  model->engine = std::make_unique<Engine>(std::move(loaded), std::move(engine_options));
  return model;
}

}  // namespace stoker::cli
