#include "plan/split_plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "base/units.h"
#include "plan/limits.h"
#include "plan/planner.h"
#include "runner/tensor_split.h"

namespace stoker {
namespace {

// For one token's sums through RAM: two kernels' worth of waiting, and three trips over the bus.
constexpr double kExchangeSeconds = 15e-6;
constexpr double kUsualBytesPerSecond = 500e9;  // Of a card that is not here.

// Heads come in few and large pieces, so a move of the shares does not do just what it should.
constexpr int kMostRebalancings = 3;
constexpr double kLeastShare = 0.02;
constexpr double kLeastMove = 0.002;

// Tensor parallelism takes a little more memory. Nearly twice the speed is worth this much of the context.
constexpr double kMostContextGivenUp = 0.25;

std::string_view without_full_stop(std::string_view text) {
  return text.substr(0, text.find_last_not_of('.') + 1);
}

std::optional<std::string> obstacle_to_tensors(const ModelSpec& spec, const Machine& machine,
                                               const PlanOptions& options) {
  if (machine.gpus.size() < 2) return "it takes several cards; see --device";
  if (machine.gpus.size() > kMostRanks) return fmt::format("it takes at most {} cards", kMostRanks);
  if (options.progressive) return "a progressive start takes one card";
  if (options.places_experts() || options.n_gpu_layers.value_or(INT32_MAX) < std::ssize(spec.layers))
    return "it needs all weights on the cards, and the flags leave some in RAM";
  return std::nullopt;
}

bool is_refused(const Plan& plan) { return plan.report.verdict() == Verdict::kRefuse; }

// By more than a desktop takes of the card that shows it.
bool are_unequal(std::span<const MemoryUse> cards) {
  const auto [least, most] = std::ranges::minmax_element(cards, {}, &MemoryUse::capacity_bytes);
  return least->capacity_bytes < most->capacity_bytes / 8 * 7;
}

// Moves weights from the cards with the least room to those with the most.
std::vector<double> rebalanced(const Plan& plan) {
  std::vector<double> room;
  room.reserve(plan.report.gpus.size());
  for (const MemoryUse& gpu : plan.report.gpus)
    room.push_back(static_cast<double>(gpu.capacity_bytes) - static_cast<double>(gpu.peak_bytes()));
  const double mean = std::reduce(room.begin(), room.end()) / static_cast<double>(room.size());
  std::vector<double> shares = plan.placement.tensor_shares;
  for (size_t card = 0; card < shares.size(); ++card)
    shares[card] =
        std::max(kLeastShare, shares[card] + (room[card] - mean) / static_cast<double>(plan.weight_bytes));
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= total;
  return shares;
}

// Equal shares are the fastest on equal cards, so they change only for more context. Nothing if none fit.
std::optional<Plan> plan_tensors(size_t cards, int wanted_context, const PlanWithShares& plan_with) {
  std::optional<Plan> best;
  std::vector<double> shares(cards, 1.0 / static_cast<double>(cards));
  for (int round = 0; round <= kMostRebalancings; ++round) {
    Plan plan = plan_with(shares);
    const std::vector<double> tried = std::exchange(shares, rebalanced(plan));
    if (!is_refused(plan) && (!best || plan.max_model_len > best->max_model_len)) best = std::move(plan);
    if (best && best->max_model_len >= wanted_context) break;
    if (std::ranges::equal(shares, tried, [](double a, double b) { return std::abs(a - b) < kLeastMove; }))
      break;
  }
  return best;
}

// Cards in turn each take the time for their own weights. Together they all wait for the slowest.
bool is_faster(const Plan& tensors, int exchanges, const Plan& layers, const Machine& machine) {
  double slowest = kUsualBytesPerSecond;
  double mean = 0;
  for (const Machine::Card& card : machine.gpus) {
    const double speed = card.bytes_per_second.value_or(kUsualBytesPerSecond);
    slowest = mean == 0 ? speed : std::min(slowest, speed);
    mean += speed / static_cast<double>(machine.gpus.size());
  }
  const auto bytes = [](const Plan& plan) {
    return static_cast<double>(plan.report.decode->gpus.bytes_per_token);
  };
  return bytes(tensors) / slowest + exchanges * kExchangeSeconds < bytes(layers) / mean;
}

// Whether a prompt's sums would take longer to cross some card's link, as over a riser, than its products
// take.
bool is_link_too_slow(uint64_t token_bytes, const Plan& layers, const Machine& machine) {
  constexpr double kPromptTokensPerDecodedToken = 50;
  const auto weight_bytes = static_cast<double>(layers.report.decode->gpus.bytes_per_token);
  return std::ranges::any_of(machine.gpus, [&](const Machine::Card& card) {
    const double products =
        weight_bytes / card.bytes_per_second.value_or(kUsualBytesPerSecond) / kPromptTokensPerDecodedToken;
    return card.link_bytes_per_second &&
           static_cast<double>(token_bytes) / *card.link_bytes_per_second > products;
  });
}

// What a split by tensors must hold to be preferred. As on one card, a dense model gives up all but a useful
// context to keep its weights out of RAM; experts in RAM cost too little for that.
double least_context(const Plan& layers, int wanted_context) {
  const int by_layers = std::min(wanted_context, layers.max_model_len);
  if (layers.placement.has_ram_weights() && !layers.placement.has_ram_experts())
    return std::min(planning::kUsefulContext, by_layers);
  return (1 - kMostContextGivenUp) * by_layers;
}

// The plan for tensor parallelism. Throws UnsplittableModel with the reason to split by layers.
Plan plan_tensors_if_better(const ModelSpec& spec, const Machine& machine, const PlanOptions& options,
                            const Plan& layers, const PlanWithShares& plan_with) {
  if (const auto obstacle = obstacle_to_tensors(spec, machine, options)) throw UnsplittableModel(*obstacle);
  const size_t cards = machine.gpus.size();
  const int wanted_context =
      std::min(options.max_model_len.value_or(spec.context_length), kContextBeforeSpeed);
  std::optional<Plan> plan = plan_tensors(
      cards,
      are_unequal(layers.report.gpus) ? std::max(wanted_context, layers.max_model_len) : wanted_context,
      plan_with);
  if (!plan) throw UnsplittableModel("it needs all weights on the cards, and they have no room for that");

  const SplitModel split = split_model(spec, plan->placement.tensor_shares);
  const bool has_choice = !options.split_mode && !is_refused(layers);
  if (has_choice && plan->max_model_len < least_context(layers, wanted_context))
    throw UnsplittableModel(
        fmt::format("it would leave a context of only {} tokens", format_count(plan->max_model_len)));
  if (has_choice && !layers.placement.has_ram_weights()) {
    const uint64_t token_bytes = sizeof(uint16_t) * split.exchanges * spec.width * (cards - 1);
    if (!is_faster(*plan, split.exchanges, layers, machine) || is_link_too_slow(token_bytes, layers, machine))
      throw UnsplittableModel("its sums between the cards would cost this model more time than it saves");
  }
  if (!split.why_whole.empty())
    plan->report.note(
        fmt::format("Some blocks run whole on every card: {}.", without_full_stop(split.why_whole)));
  return *std::move(plan);
}

}  // namespace

Plan plan_split(const ModelSpec& spec, const Machine& machine, const PlanOptions& options,
                const PlanWithShares& plan_with) {
  Plan layers = plan_with({});
  const bool is_asked = options.split_mode == SplitMode::kTensor;
  if (!is_asked && (options.split_mode || machine.gpus.size() < 2)) return layers;
  try {
    return plan_tensors_if_better(spec, machine, options, layers, plan_with);
  } catch (const UnsplittableModel& reason) {
    const bool is_missed = is_asked && machine.gpus.size() > 1;
    layers.report.notes.push_back(
        {is_missed ? Verdict::kWarn : Verdict::kOk,
         fmt::format("Tensor parallelism is off: {}.", without_full_stop(reason.what()))});
    return layers;
  }
}

}  // namespace stoker
