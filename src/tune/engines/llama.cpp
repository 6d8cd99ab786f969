#include <algorithm>

#include "tune/engines/engine.h"
#include "tune/run/log_reading.h"

namespace stoker::tune {
namespace {

std::optional<Measures> affected_by_llama_flag(std::string_view flag) {
  using enum Measure;
  if (is_one_of(flag, {"-b", "--batch-size", "-ub", "--ubatch-size", "-tb", "--threads-batch"}))
    return Measures{kTogether, kPrefill};
  if (is_one_of(flag, {"-t", "--threads", "-lm", "--load-mode"}))
    return Measures{kAlone, kTogether, kPrefill};
  if (is_one_of(flag, {"-np", "--parallel"})) return Measures{kTogether};
  if (is_one_of(flag, {"-c", "--ctx-size"})) return Measures{kTogether, kCapacity};
  if (is_one_of(flag, {"-cram", "--cache-ram", "--cache-reuse", "-ctxcp", "--ctx-checkpoints"}))
    return Measures{kWarm, kEvicted};
  return std::nullopt;
}

std::vector<Variable> common_llama_variables(const MachineFacts& machine) {
  std::vector<Variable> variables = {{"--ubatch-size", {256, 1024, 2048}},
                                     {"--flash-attn", {"on", "off"}},
                                     {"--threads", thread_counts(machine)}};
  // Weights that stay in RAM reach a card faster from pinned memory than from a mapped file.
  if (machine.gpu_bytes > 0) variables.push_back({"--load-mode", {"none"}});
  return variables;
}

class LlamaServer : public Engine {
 public:
  using Engine::Engine;

  DefaultSweep defaults(const MachineFacts& machine) const override {
    // Without one pool for all slots, more of them would mean a shorter context for each.
    DefaultSweep chosen{.base = {{"--kv-unified", true}},
                        .variables = common_llama_variables(machine),
                        .kv_range = KvRange{"--ctx-size", 8192, 262144, 8192}};
    chosen.variables.push_back({"--parallel", {8, 32}});
    chosen.variables.push_back({"--cache-ram", {static_cast<int64_t>(machine.ram_bytes / 4 / kMiB)}});
    return chosen;
  }

  std::optional<Measures> affected_by(std::string_view flag) const override {
    return affected_by_llama_flag(flag);
  }
  std::optional<std::string> read_help() const override { return capture_help(program_with({"--help"})); }

  std::optional<std::string> why_cannot_fit(const Settings&) const override { return std::nullopt; }

  Arguments server_command(const Settings& settings, std::optional<int> port) const override {
    Arguments head = server_program();
    head.insert(head.end(), {"-m", sweep().model});
    return assemble(head, server_settings(settings), port);
  }

  // Its routes do not tell whether the slots share one pool.
  void correct_facts(std::string_view log, bench::ServerFacts& facts) const override {
    if (log.find("kv_unified = 'true'") != std::string_view::npos)
      facts.kv_capacity_tokens = number_after(log, "n_ctx_slot = ");
  }

 protected:
  virtual Arguments server_program() const { return sweep().command; }
};

// A setting of llama-bench as the server spells it. None for one that only shapes the benchmark.
std::optional<Setting> for_llama_server(Setting setting) {
  const std::string& flag = setting.name;
  if (is_one_of(flag, {"-p", "--n-prompt", "-n", "--n-gen", "-pg", "-d", "--n-depth", "--delay",
                       "--no-warmup", "--progress", "-embd", "--embeddings"})) {
    return std::nullopt;
  }
  std::string text = as_text(setting.value);
  if (is_one_of(flag, {"-nkvo", "--no-kv-offload", "--no-host", "-dio", "--direct-io"}))
    return Setting{flag, text != "0"};
  if (is_one_of(flag, {"-nopo", "--no-op-offload"})) return Setting{"--no-op-offload", text != "0"};
  if (is_one_of(flag, {"-mmp", "--mmap"})) return Setting{"--no-mmap", text == "0"};
  const bool has_slashes = is_one_of(flag, {"-ts", "--tensor-split", "-dev", "--device"});
  if (has_slashes || is_one_of(flag, {"-ot", "--override-tensor"})) {
    std::ranges::replace_if(text, [&](char c) { return c == ';' || (has_slashes && c == '/'); }, ',');
    setting.value = text;
  }
  return setting;
}

// It searches with llama-bench, and confirms and serves with the llama-server beside it.
class LlamaBench final : public LlamaServer {
 public:
  using LlamaServer::LlamaServer;

  DefaultSweep defaults(const MachineFacts& machine) const override {
    return {.variables = common_llama_variables(machine)};
  }

  std::optional<Arguments> tool_command(const Settings& settings, const Workload& workload,
                                        int repeats) const override {
    Arguments head = program_with({"-m", sweep().model, "-o", "jsonl", "-r", std::to_string(repeats), "-v"});
    // A flag that is given twice makes it run both values.
    const auto add_unless_set = [&](const char* flag, const char* long_flag, int tokens) {
      if (value_in(settings, flag) == Value(false) && value_in(settings, long_flag) == Value(false))
        head.insert(head.end(), {flag, std::to_string(tokens)});
    };
    add_unless_set("-p", "--n-prompt", *workload.prefill_tokens);
    add_unless_set("-n", "--n-gen", *workload.output_tokens);
    return assemble(head, settings, std::nullopt);
  }

  bool has_server() const override {
    Arguments command = server_program();
    command.emplace_back("--version");
    try {
      return run_and_capture(command, Seconds(60)).exit_status == 0;
    } catch (const Error&) {
      return false;
    }
  }

  Settings server_settings(const Settings& settings) const override {
    Settings translated;
    for (const Setting& setting : settings) {
      if (const auto same = for_llama_server(setting)) assign(translated, same->name, same->value);
    }
    return translated;
  }

 private:
  Arguments server_program() const override {
    Arguments program = sweep().command;
    program.back() = std::filesystem::path(program.back()).replace_filename("llama-server");
    return program;
  }
};

}  // namespace

std::unique_ptr<Engine> make_llama_server(const Sweep& sweep) { return std::make_unique<LlamaServer>(sweep); }
std::unique_ptr<Engine> make_llama_bench(const Sweep& sweep) { return std::make_unique<LlamaBench>(sweep); }

}  // namespace stoker::tune
