#include "runner/experts.h"

#include <algorithm>
#include <array>
#include <future>
#include <utility>

#include "runner/expert_usage.h"

namespace stoker {
namespace {

// With this many tokens, 16 cores need as long to compute an expert as PCIe 5.0 x16 to carry it.
constexpr int kTokensThatPayForStreaming = 6;

// With fewer tokens, the CPU waits for RAM, and needs as long as with this many.
constexpr int kTokensThatHideReading = 5;

// A prompt hints at the experts that its reply will need, about as well as this many tokens of that reply.
constexpr float kPromptWeight = 32;

// By the mean tokens for each expert. Up to the first number, few are busy enough to stream. Above the
// second, it pays more to start the copies before the routing is known than to leave the idle experts out.
constexpr int kMostMeanTokensOnHost = 6;
constexpr int kMostMeanTokensOnBoth = 24;

// Swaps hold up the next step, so they come in batches, which fill the bus, of a few milliseconds.
constexpr int kStepsPerReview = 4;
constexpr size_t kMostSwappedBytes = size_t{256} << 20;

int rows_for(int mean_tokens, const DeclaredShard& shard) {
  const ExpertLimits limits = shard.expert_limits();
  return static_cast<int>(mean_tokens * shard.shard().cpu_to_bus * limits.count / limits.used);
}

void upload_table(Device& device, ExpertWeights* table, std::span<const ExpertWeights> experts) {
  device.upload(table, experts.data(), experts.size_bytes());
}

struct LayerMemory {
  LayerMemory(Arena& arena, const RoutedExperts& experts, int absent, const DeviceSizes& device)
      : table(arena.take<ExpertWeights>(experts.count())),
        places(arena.take<std::byte>((experts.held().count - absent) *
                                     device.expert_bytes(shape_of(experts.stored->front())))) {}

  ExpertWeights* table;
  std::byte* places;
};

}  // namespace

struct Experts::ExpertLayer final : LoadedExperts {
  ExpertLayer(Experts& experts, const RoutedExperts& routed, int absent_count)
      : owner(experts),
        stored(*routed.stored),
        shape(shape_of(stored.front())),
        used(routed.used),
        activation(routed.activation),
        biases{routed.gate_bias.loaded, routed.up_bias.loaded, routed.down_bias.loaded},
        absent(absent_count),
        collective(routed.collective),
        on_device(stored.size()),
        in_ram(stored.size()),
        places(stored.size()),
        usage(stored.size()) {
    if (absent > 0 && biases.gate)
      host_biases = {routed.gate_bias.read(), routed.up_bias.read(), routed.down_bias.read()};
  }

  MixExpertsArgs args_on_host() const {
    MixExpertsArgs args{.shape = shape,
                        .experts = in_ram.data(),
                        .expert_count = static_cast<int>(in_ram.size()),
                        .activation = activation};
    if (biases.gate) args.biases = {host_biases[0].data(), host_biases[1].data(), host_biases[2].data()};
    return args;
  }

  std::vector<int> absent_where(auto is_wanted) const {
    std::vector<int> experts;
    for (int expert = 0; expert < std::ssize(in_ram); ++expert) {
      if (in_ram[expert].gate && is_wanted(expert)) experts.push_back(expert);
    }
    return experts;
  }

  void mix(View<const ExpertChoice> choices, const std::optional<SharedExpert>& shared, const Batch& batch,
           Streams& streams) override {
    const MixExpertsArgs args{.input = streams.input,
                              .choices = choices,
                              .shape = shape,
                              .experts = table,
                              .expert_count = static_cast<int>(stored.size()),
                              .activation = activation,
                              .biases = biases,
                              .shared = shared};
    streams.output = owner.mix(*this, args, batch.is_captured);
    if (collective) streams.output = collective->all_reduce(streams.output);
  }

  Experts& owner;
  const std::vector<StoredExpert>& stored;
  ExpertShape shape;
  int used;
  Activation activation;
  ExpertBiases biases;  // On the device, which has those of absent experts too.
  std::array<std::vector<float>, 3> host_biases;
  int absent;
  Collective* collective;  // Null unless other devices have some of the experts.
  Buffer memory;
  ExpertWeights* table = nullptr;  // The device's copy of `on_device`.
  // By expert. Each is null in one of the two, or in both if another device has it.
  std::vector<ExpertWeights> on_device;
  std::vector<ExpertWeights> in_ram;
  std::vector<std::byte*> places;
  ExpertUsage usage;
};

size_t Experts::layer_bytes(const RoutedExperts& experts, int absent, const DeviceSizes& device) {
  return arena_bytes<LayerMemory>(experts, absent, device);
}

size_t Experts::working_bytes(const DeclaredShard& shard, const DeviceSizes& device) {
  const ExpertLimits most = shard.expert_limits();
  return arena_bytes<StreamingMemory>(shard, device) +
         (most.streamed_bytes > 0 ? HostMixer::device_bytes(rows_for(kMostMeanTokensOnBoth, shard), most)
                                  : 0);
}

Experts::StreamingMemory::StreamingMemory(Arena& arena, const DeclaredShard& shard,
                                          const DeviceSizes& device) {
  size_t most_bytes = 0;
  for (const DeclaredShard::Part& part : shard.parts()) {
    if (part.absent_experts == 0) continue;
    const size_t bytes_each = device.expert_bytes(shape_of(part.experts()->stored->front()));
    most_bytes = std::max(most_bytes, part.absent_experts * bytes_each);
  }
  whole_table = arena.take<ExpertWeights>(shard.expert_limits().count);
  places = arena.take<std::byte>(most_bytes);
}

Experts::Experts(const DeclaredShard& shard, Device& device, int host_threads)
    : device_(device),
      swaps_(shard.shard().swaps_experts),
      most_host_rows_(rows_for(kMostMeanTokensOnHost, shard)),
      most_shared_rows_(rows_for(kMostMeanTokensOnBoth, shard)),
      busy_tokens_(kTokensThatPayForStreaming * shard.shard().cpu_to_bus),
      streaming_buffer_(device.allocate(arena_bytes<StreamingMemory>(shard, device))),
      streaming_(lay_out<StreamingMemory>(streaming_buffer_.get(), shard, device)) {
  if (const ExpertLimits most = shard.expert_limits(); most.streamed_bytes > 0) {
    host_.emplace(device, most_shared_rows_, most, host_threads);
  }
}

std::unique_ptr<LoadedExperts> Experts::load_layer(Device& loader, const RoutedExperts& experts, int absent) {
  auto layer = std::make_unique<ExpertLayer>(*this, experts, absent);
  layer->memory = loader.allocate(layer_bytes(experts, absent, loader));
  const auto memory = lay_out<LayerMemory>(layer->memory.get(), experts, absent, loader);
  layer->table = memory.table;

  std::vector<Arrival> arrivals;
  for (int expert = experts.held().first; expert < experts.held().end(); ++expert) {
    if (expert < absent) {
      layer->in_ram[expert] = host_->find(layer->stored[expert]);
    } else {
      arrivals.push_back(
          {layer.get(), expert, memory.places + arrivals.size() * loader.expert_bytes(layer->shape)});
    }
  }
  load(loader, arrivals);
  if (absent > 0) partly_in_ram_.push_back(layer.get());
  return layer;
}

// Arrivals of one layer follow each other.
void Experts::load(Device& device, std::span<const Arrival> arrivals) {
  std::vector<ExpertLoad> loads;
  for (const auto& [layer, expert, place] : arrivals) loads.push_back({&layer->stored[expert], place});
  const std::vector<ExpertWeights> loaded = device.load_experts(loads);
  for (size_t i = 0; i < arrivals.size(); ++i) {
    const auto& [layer, expert, place] = arrivals[i];
    layer->on_device[expert] = loaded[i];
    layer->in_ram[expert] = {};
    layer->places[expert] = place;
    if (i + 1 == arrivals.size() || arrivals[i + 1].layer != layer)
      upload_table(device, layer->table, layer->on_device);

    const StoredExpert& stored = *loads[i].stored;
    if (loaded[i].gate == stored.gate.bytes.data()) continue;  // The device reads the file itself.
    for (const StoredTensor* matrix : {&stored.gate, &stored.up, &stored.down}) matrix->release_pages();
  }
}

PartialSums Experts::mix(ExpertLayer& layer, MixExpertsArgs args, bool is_captured) {
  const int rows = args.input.rows;
  if (layer.absent == 0) return device_.mix_experts(args);
  if (rows > most_shared_rows_) {
    args.experts = stream_experts(layer, layer.absent_where([](int /*expert*/) { return true; }));
    return device_.mix_experts(args);
  }
  if (rows > most_host_rows_) return mix_on_both(layer, args);
  host_->send(args);
  const bool has_own = layer.absent < args.expert_count || args.shared;
  const PartialSums own = has_own ? device_.mix_experts(args) : PartialSums{};
  if (!is_captured) serve(layer, rows);
  return host_->fetch(rows, own);
}

PartialSums Experts::mix_on_both(ExpertLayer& layer, MixExpertsArgs args) {
  const int rows = args.input.rows;
  host_->send(args);
  std::vector<int> tokens(args.expert_count);
  const std::span<const ExpertChoice> choices = host_->receive(rows, layer.used);
  for (const ExpertChoice& choice : choices) ++tokens[choice.expert];
  layer.usage.count(choices, kPromptWeight / static_cast<float>(rows));
  const std::vector<int> busy =
      share_of_bus(layer.absent_where([&](int expert) { return tokens[expert] > 0; }), tokens);

  std::vector<ExpertWeights> left = layer.in_ram;
  for (const int expert : busy) left[expert] = {};
  MixExpertsArgs on_host = layer.args_on_host();
  on_host.experts = left.data();
  std::future<void> computed = std::async(std::launch::async, [&] { host_->reply(on_host); });

  args.experts = stream_experts(layer, busy);
  const PartialSums own = device_.mix_experts(args);
  computed.get();
  return host_->fetch(rows, own);
}

// The bus takes the busiest experts, and the CPU the others, so that both finish together. Times are in that
// of one expert on the bus.
std::vector<int> Experts::share_of_bus(std::vector<int> chosen, std::span<const int> tokens) const {
  std::ranges::sort(chosen, std::greater{}, [&](int expert) { return tokens[expert]; });
  for (double on_cpu = 0; !chosen.empty(); chosen.pop_back()) {
    on_cpu += std::max(tokens[chosen.back()], kTokensThatHideReading) / busy_tokens_;
    if (on_cpu >= static_cast<double>(chosen.size())) break;
  }
  std::ranges::sort(chosen);  // Neighbours cross in one copy.
  return chosen;
}

// Where this thread runs ahead of the device, the copies overlap the layer before.
const ExpertWeights* Experts::stream_experts(const ExpertLayer& layer, std::span<const int> experts) {
  const size_t expert_bytes = device_.expert_bytes(layer.shape);
  std::vector<ExpertLoad> loads;
  for (const int expert : experts) {
    loads.push_back({&layer.stored[expert], streaming_.places + loads.size() * expert_bytes});
  }
  const std::vector<ExpertWeights> streamed = device_.load_experts(loads);
  std::vector<ExpertWeights> whole = layer.on_device;
  for (size_t i = 0; i < loads.size(); ++i) whole[loads[i].stored - layer.stored.data()] = streamed[i];
  upload_table(device_, streaming_.whole_table, whole);
  return streaming_.whole_table;
}

void Experts::serve(ExpertLayer& layer, int rows) {
  const std::span<const ExpertChoice> choices = host_->receive(rows, layer.used);
  host_->reply(layer.args_on_host());
  layer.usage.count(choices);
}

void Experts::serve_replay(int rows) {
  for (ExpertLayer* layer : partly_in_ram_) serve(*layer, rows);
}

void Experts::adapt() {
  if (!swaps_ || !host_ || ++steps_ % kStepsPerReview != 0) return;
  struct Offer {
    ExpertLayer* layer;
    ExpertUsage::Swap swap;
  };
  std::vector<Offer> offers;
  for (ExpertLayer* layer : partly_in_ram_) {
    for (const ExpertUsage::Swap& swap : layer->usage.review(layer->on_device))
      offers.push_back({layer, swap});
  }
  std::ranges::sort(offers, std::greater{}, [](const Offer& offer) { return offer.swap.gain; });

  std::vector<Arrival> arrivals;
  size_t bytes = 0;
  for (const auto& [layer, swap] : offers) {
    if (bytes >= kMostSwappedBytes) break;
    bytes += layer->stored[swap.arriving].bytes();
    layer->on_device[swap.leaving] = {};
    layer->in_ram[swap.leaving] = host_->find(layer->stored[swap.leaving]);
    arrivals.push_back({layer, swap.arriving, layer->places[swap.leaving]});
  }
  if (arrivals.empty()) return;
  std::ranges::sort(arrivals, {}, &Arrival::layer);
  load(device_, arrivals);
}

}  // namespace stoker
