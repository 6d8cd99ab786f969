#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"
#include "base/units.h"
#include "plan/limits.h"
#include "plan/planner.h"

namespace stoker::planning {
namespace {

struct StepDefaults {
  int sequences;
  int tokens;
  int prefill_beside_decodes = tokens;
};

// A GPU reads 4,096 tokens in about a tenth of a second. A CPU needs that for a few dozen, so its steps are
// no larger than its products need to be efficient, and smaller still while users wait for their next token.
constexpr StepDefaults kGpuSteps{.sequences = 256, .tokens = 4096};
// A step unpacks all quantised weights once, whatever its size. Twice the size reads long prompts 3 % faster,
// but a new request waits for the step. So it is for a card as fast as an H100, of which the model needs at
// most half.
constexpr StepDefaults kLongGpuSteps{.sequences = 256, .tokens = 8192, .prefill_beside_decodes = 4096};
constexpr double kFastCardBytesPerSecond = 2.5e12;
constexpr StepDefaults kGpuEncoderSteps{.sequences = 256, .tokens = 8192};  // Encoders are small.
constexpr StepDefaults kCpuSteps{.sequences = 128, .tokens = 512, .prefill_beside_decodes = 128};

// Where a card is short of memory. Each sequence costs rows as wide as the vocabulary, a megabyte or more.
constexpr int kFewSequences = 32;
constexpr int kLeanChunk = 2048;
constexpr std::array kSmallChunks{1024, 512};  // Below these, a GPU reads prompts much more slowly.
constexpr StepDefaults kSplitSteps{.sequences = kFewSequences, .tokens = 512, .prefill_beside_decodes = 128};

// Experts in RAM cross the bus once for each chunk, which should take as long to compute. A card multiplies
// by roughly this many weights in the time that it reads one byte of its own memory.
constexpr double kProductsPerMemoryByte = 20;
constexpr double kUsualMemoryToLink = 50;  // Their speeds, for a card that is not here.
constexpr uint64_t kLeastStreamingChunk = 4096;
constexpr uint64_t kMostStreamingChunk = 16384;

// The pool of a model that does not fit.
constexpr int kReservedTokens = 32768;

// Whole layers on the CPU read prompts many times more slowly, so a small card first gives up some context.
constexpr std::array kContextsBesideMlps{kReservedTokens, 24576, 16384};

// The recurrent states that a placement leaves room for. The pool grows later, if there is more.
struct StateReserve {
  int sequences;
  int snapshots;
};
constexpr StateReserve kUsefulStates{.sequences = 2, .snapshots = kLeastSnapshots};
constexpr StateReserve kReservedStates{.sequences = 4, .snapshots = 6};  // Beside kReservedTokens.

constexpr int kAllExperts = std::numeric_limits<int>::max();

// Of a card's free memory, for other programs and for what no plan sees.
uint64_t gpu_margin(uint64_t free_bytes) { return std::min(free_bytes / 10, kGiB); }

uint64_t products_per_bus_byte(const Machine::Card& card) {
  const bool is_known = card.bytes_per_second && card.link_bytes_per_second;
  return static_cast<uint64_t>(
      kProductsPerMemoryByte *
      (is_known ? *card.bytes_per_second / *card.link_bytes_per_second : kUsualMemoryToLink));
}

std::vector<uint64_t> gpu_budgets(const Machine& machine, const PlanOptions& options) {
  const std::vector<uint64_t>& given = options.gpu_memory;
  std::vector<uint64_t> budgets;
  budgets.reserve(machine.gpus.size());
  for (const Machine::Card& card : machine.gpus) {
    budgets.push_back(given.empty() ? card.free_bytes - gpu_margin(card.free_bytes)
                                    : given[std::min(budgets.size(), given.size() - 1)]);
  }
  return budgets;
}

// Tries placements from the fastest down, by asking the model's own sizing what each would take. Where none
// fits, the last one stays in the layout.
class Placer {
 public:
  explicit Placer(Layout& layout) : layout_(layout) {}

  void place() {
    placement_.cpu_to_bus = layout_.model.cpu_to_bus;
    placement_.tensor_shares = layout_.model.tensor_shares;
    placement_.splits_tensors() ? keep_all_on_cards() : choose();
    layout_.least_pages = pages_;
  }

 private:
  void choose() {
    const bool experts_by_hand = layout_.has_experts() && options_.places_experts();
    // Experts and MLPs in RAM are computed now by the CPU and now by a card, which round differently.
    const bool may_move_experts = layout_.has_experts() && !experts_by_hand && !options_.deterministic;
    const bool wants_all_on_gpus =
        cards_ > 0 && !experts_by_hand && options_.n_gpu_layers.value_or(layers_) >= layers_;
    const int context = may_move_experts || wants_all_on_gpus ? kReservedTokens : kUsefulContext;
    if (move_nothing(context, may_move_experts ? kReservedStates : kUsefulStates)) return;
    if (wants_all_on_gpus && shrink_steps()) return;
    if (wants_all_on_gpus && !may_move_experts && shorten_context()) return;
    if (may_move_experts && move_experts()) return;
    if (experts_by_hand || options_.n_gpu_layers) return;
    if (layout_.has_experts() || options_.deterministic || !move_mlps()) move_layers();
  }

  void keep_all_on_cards() {
    if (!move_nothing(kReservedTokens, kUsefulStates) && !shrink_steps()) shorten_context();
  }

  // Other than what the user has moved.
  bool move_nothing(int context, StateReserve states) {
    pages_ = given_pages().value_or(layout_.pages_for(context));
    states_ = states;
    const int layers = cards_ == 0 ? 0 : std::min(options_.n_gpu_layers.value_or(layers_), layers_);
    split_evenly(layers);
    return lengthen_steps() || std::ranges::any_of(step_choices(), [&](const StepDefaults& steps) {
             limit_steps(steps);
             balance();
             return fits();
           });
  }

  bool lengthen_steps() {
    if (options_.is_one_of_several || options_.keeps_all_pages) return false;  // The rest has other uses.
    if (cards_ != 1 || placement_.cpu_layers > 0 || options_.places_experts() || is_encoder() ||
        layout_.machine.gpus.front().bytes_per_second.value_or(0) < kFastCardBytesPerSecond)
      return false;
    limit_steps(kLongGpuSteps);
    return fits() && fills().front() <= 0.5;
  }

  // Large steps read prompts only a little faster. The memory of their buffers is worth more as context.
  bool shrink_steps() {
    return std::ranges::any_of(kSmallChunks, [&](int chunk) {
      limit_steps(lean_steps(chunk));
      balance();
      return fits();
    });
  }

  // Claims all the room that there is for pages, or more recurrent states would take it.
  bool shorten_context() {
    if (given_pages()) return false;
    const auto holds = [&](int more_pages) {
      pages_ = layout_.pages_for(kUsefulContext + more_pages * kPageTokens);
      balance();
      return fits();
    };
    return holds(0) && holds(most_that_fit((kReservedTokens - kUsefulContext) / kPageTokens, holds));
  }

  // The layers keep their cards if they can, since they were shared out by their whole size.
  bool move_experts() {
    pages_ = given_pages().value_or(kReservedTokens / kPageTokens);
    placement_.swaps_experts = options_.load_mode.value_or(LoadMode::kMmap) == LoadMode::kMmap;
    clear_experts();
    const StepDefaults modest = step_choices().back();
    limit_steps(modest);
    if (!fits()) balance();
    if (!fits()) {
      pages_ = given_pages().value_or(layout_.pages_for(kUsefulContext));
      states_ = kUsefulStates;
      limit_steps(modest);
      return fits();
    }
    layout_.reserved_pages = pages_;
    add_experts();
    const StepDefaults paying = step_choices().front();
    clear_experts();
    limit_steps(paying);
    if (!fits()) limit_steps(modest);
    add_experts();
    return true;
  }

  // MLPs leave before attention does. They have no state, so a prompt can borrow them, and the KV cache
  // stays.
  bool move_mlps() {
    const std::vector<uint64_t>& bytes = layout_.model.mlp_bytes;
    if (cards_ == 0 || std::reduce(bytes.begin(), bytes.end()) == 0) return false;
    states_ = kUsefulStates;  // Each state would push another MLP out, and snapshots can lie in RAM.
    for (const uint64_t of_layer : bytes) placement_.ram_mlps.push_back(of_layer > 0);
    const auto fits_context = [&](int tokens) {
      layout_.reserved_pages = pages_ = given_pages().value_or(tokens / kPageTokens);
      split_evenly(layers_);
      return shrink_steps();  // Larger buffers would push more MLPs out, and slow every reply.
    };
    if (std::ranges::none_of(kContextsBesideMlps, fits_context)) {
      placement_.ram_mlps.clear();
      return false;
    }
    for (int card = 0; card < cards_; ++card) {
      const LayerRange layers = placement_.gpu_shard(card).layers;
      // Evenly spread, so that the bus has the time of the others to carry those in RAM.
      const auto holds = [&](int count) {
        for (int i = 0; i < layers.count; ++i) {
          const bool is_held = (i + 1) * count / layers.count > i * count / layers.count;
          placement_.ram_mlps[layers.first + i] = !is_held && bytes[layers.first + i] > 0;
        }
        return fills()[card] <= 1;
      };
      holds(most_that_fit(layers.count, holds));
    }
    return true;
  }

  void move_layers() {
    layout_.reserved_pages = pages_ = given_pages().value_or(kReservedTokens / kPageTokens);
    states_ = kReservedStates;
    limit_steps(kSplitSteps);
    const auto fits_layers = [&](int layers) {
      split_evenly(layers);
      balance();
      return fits();
    };
    fits_layers(std::max(1, most_that_fit(layers_, fits_layers)));
  }

  std::optional<uint64_t> given_pages() const {
    if (options_.kv_cache_memory_bytes) return layout_.pools().pages_within(*options_.kv_cache_memory_bytes);
    if (options_.max_model_len) return layout_.pages_for(*options_.max_model_len);
    return std::nullopt;
  }

  bool is_encoder() const {
    return layout_.model.page_bytes + layout_.model.window_page_bytes + layout_.model.state_bytes == 0;
  }

  // For the present placement, the best first.
  std::vector<StepDefaults> step_choices() const {
    if (placement_.cpu_layers == layers_) return {kCpuSteps};
    if (placement_.cpu_layers > 0) return {kSplitSteps};
    if (is_encoder()) return {kGpuEncoderSteps, kGpuSteps, lean_steps(kLeanChunk)};
    uint64_t streamed_bytes = 0;
    for (int layer = 0; layer < layers_; ++layer) {
      streamed_bytes += placement_.ram_experts[layer] * layout_.model.layers[layer].stored_bytes_each;
    }
    if (streamed_bytes == 0) return {kGpuSteps, lean_steps(kLeanChunk)};
    const uint64_t paying =
        std::bit_ceil(streamed_bytes * products_per_bus_byte(layout_.machine.gpus.front()) /
                      layout_.model.weights_per_token);
    return {lean_steps(std::clamp(paying, kLeastStreamingChunk, kMostStreamingChunk)),
            lean_steps(kLeastStreamingChunk)};
  }

  StepDefaults lean_steps(uint64_t chunk) const {
    return {.sequences = kFewSequences, .tokens = std::min(static_cast<int>(chunk), plan_.max_model_len)};
  }

  void limit_steps(const StepDefaults& defaults) {
    const std::optional<int>& tokens = options_.max_num_batched_tokens;
    plan_.max_num_seqs =
        options_.max_num_seqs.value_or(std::min(defaults.sequences, tokens.value_or(defaults.sequences)));
    plan_.max_num_batched_tokens = tokens.value_or(std::max(defaults.tokens, plan_.max_num_seqs));
    if (is_encoder()) {
      // An encoder reads each text in one step.
      plan_.max_model_len = std::min(plan_.max_model_len, tokens.value_or(kMostStepTokens));
      plan_.max_num_batched_tokens = std::max(plan_.max_num_batched_tokens, plan_.max_model_len);
    }
    plan_.max_prefill_beside_decodes = tokens.value_or(defaults.prefill_beside_decodes);
    layout_.usual_sequences = plan_.max_num_seqs;
    if (layout_.model.state_bytes == 0) return;
    plan_.max_num_seqs = options_.max_num_seqs.value_or(std::min(plan_.max_num_seqs, states_.sequences));
    plan_.states = plan_.max_num_seqs + options_.state_snapshots.value_or(states_.snapshots);
  }

  void split_evenly(int layers) {
    placement_.cpu_layers = layers_ - layers;
    if (placement_.splits_tensors()) {
      placement_.gpu_layers.assign(cards_, layers_);
      placement_.ram_experts.assign(layers_, 0);
      return;
    }
    placement_.gpu_layers.assign(cards_, 0);
    for (int layer = 0; layer < layers; ++layer) ++placement_.gpu_layers[layer % cards_];
    spread_experts();
  }

  // Where only some layers have KV, handing on one at a time can get stuck short of a split that fits.
  void balance() {
    if (cards_ < 2 || placement_.splits_tensors()) return;
    send_layers();
    if (fits()) return;
    const Placement evenest = placement_;
    fill_in_order();
    if (fits()) return send_layers();
    placement_ = evenest;
  }

  // Each card takes all that it can hold, and the last one the rest.
  void fill_in_order() {
    std::vector<int>& shares = placement_.gpu_layers;
    std::ranges::fill(shares, 0);
    shares.back() = layers_ - placement_.cpu_layers;
    for (int card = 0; card + 1 < cards_; ++card) {
      const int left = shares.back();
      const auto holds = [&](int layers) {
        shares[card] = layers;
        shares.back() = left - layers;
        spread_experts();
        return fills()[card] <= 1;
      };
      holds(most_that_fit(left, holds));
    }
  }

  // From the fullest card, for as long as that leaves the cards less full.
  void send_layers() {
    while (true) {
      const std::vector<double> before = fills();
      const auto fullest = std::ranges::max_element(before);
      const auto from = static_cast<int>(fullest - before.begin());
      if (placement_.gpu_layers[from] <= 1) return;
      double best_fill = *fullest;
      int best = from;
      for (int to = 0; to < cards_; ++to) {
        move_layer(from, to);
        const std::vector<double> after = fills();
        move_layer(to, from);
        if (const double fill = std::max(after[from], after[to]);
            fill < best_fill && std::ranges::max(after) <= *fullest) {
          best_fill = fill;
          best = to;
        }
      }
      if (best == from) return;
      move_layer(from, best);
    }
  }

  void move_layer(int from, int to) {
    --placement_.gpu_layers[from];
    ++placement_.gpu_layers[to];
    spread_experts();
  }

  void clear_experts() {
    experts_on_.assign(cards_, 0);
    spread_experts();
  }

  void add_experts() {
    int all = 0;
    for (const LayerExperts& layer : layout_.model.layers) all += layer.count;
    for (int card = 0; card < cards_; ++card) {
      const auto fits_experts = [&](int count) {
        experts_on_[card] = count;
        spread_experts();
        return fills()[card] <= 1;
      };
      fits_experts(most_that_fit(all, fits_experts));
    }
  }

  // Evenly over each card's layers: then the CPU and the card work at once in every layer, and the room for
  // one layer's visiting experts is small.
  void spread_experts() {
    const std::vector<LayerExperts>& layers = layout_.model.layers;
    placement_.ram_experts.resize(layers_);
    std::ranges::transform(layers, placement_.ram_experts.begin(), &LayerExperts::count);
    for (int card = 0, end = placement_.cpu_layers; card < cards_; ++card) {
      const int first = std::max(end, options_.cpu_moe ? layers_ : options_.n_cpu_moe.value_or(0));
      end += placement_.gpu_layers[card];
      int64_t candidates = 0;
      for (int layer = first; layer < end; ++layer) candidates += layers[layer].count;
      int64_t places = std::min<int64_t>(experts_on_[card], candidates);
      for (int layer = first; layer < end && places > 0; ++layer) {
        const int64_t taken = places * layers[layer].count / candidates;
        placement_.ram_experts[layer] -= static_cast<int>(taken);
        places -= taken;
        candidates -= layers[layer].count;
      }
    }
  }

  // For each card, its weights, states and pages over the room that its buffers leave for them.
  std::vector<double> fills() const {
    const ModelNeeds needs = layout_.model.needs(plan_);
    std::vector<double> result(cards_);
    for (int card = 0; card < cards_; ++card) {
      const Needs& on_card = needs.gpus[card];
      const uint64_t room =
          saturating_subtract(layout_.budgets[card], on_card.working_bytes + on_card.runtime_bytes);
      result[card] =
          static_cast<double>(on_card.weight_bytes + on_card.state_pool_bytes + kv_bytes(on_card)) /
          static_cast<double>(std::max<uint64_t>(room, 1));
    }
    return result;
  }

  // A size that the user gave is divided between the pools by the limits on steps, which may have changed.
  uint64_t kv_bytes(const Needs& layers) const {
    return layout_.pools().bytes(given_pages().value_or(pages_), layers);
  }

  bool fits() const {
    return std::ranges::all_of(fills(), [](double fill) { return fill <= 1; });
  }

  Layout& layout_;
  const PlanOptions& options_ = layout_.options;
  Plan& plan_ = layout_.plan;
  Placement& placement_ = plan_.placement;
  const int layers_ = static_cast<int>(layout_.model.layers.size());
  const int cards_ = static_cast<int>(layout_.budgets.size());
  std::vector<int> experts_on_ = std::vector<int>(cards_, kAllExperts);  // The most that each card holds.
  uint64_t pages_ = 0;                                                   // What the pool must have room for.
  StateReserve states_{};
};

}  // namespace

void place_weights(Layout& layout) {
  layout.budgets = gpu_budgets(layout.machine, layout.options);
  Placer(layout).place();
  layout.needs = layout.model.needs(layout.plan);
}

}  // namespace stoker::planning
