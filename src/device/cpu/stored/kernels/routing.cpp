#include "device/cpu/kernels/sums.h"
#include "device/operations.h"

namespace stoker::cpu::STOKER_ISA {

[[gnu::flatten]] void route_row(const RouteArgs& args, int row) {
  const SumsRow sums(args.scores, row);
  const auto scores_at = [&](int first, int lanes) {
    return args.bias ? sums.at(first, lanes) + load(args.bias + first, lanes) : sums.at(first, lanes);
  };
  const int used = args.choices.columns;
  ExpertChoice* choices = args.choices.row(row);

  // An insertion sort, during which the weights hold scores.
  for_vectors(args.scores.columns, [&](int first, int lanes) {
    const Floats numbers = max(scores_at(first, lanes), splat(-kInfinity));  // NaN comes last.
    for (int lane = 0; lane < lanes; ++lane) {
      int place = std::min(first + lane, used);
      for (; place > 0 && choices[place - 1].weight < numbers[lane]; --place) {
        if (place < used) choices[place] = choices[place - 1];
      }
      if (place < used) choices[place] = {first + lane, numbers[lane]};
    }
  });

  const float best = choices[0].weight;
  float total = 0;
  for (int i = 0; i < used; ++i) total += choices[i].weight = exp(splat(choices[i].weight - best))[0];
  if (!args.normalizes) {
    Floats masses{};
    for_vectors(args.scores.columns, [&](int first, int lanes) {
      masses += lane_numbers() < lanes ? exp(scores_at(first, lanes) - best) : Floats{};
    });
    total = sum_of_lanes(masses);
  }
  for (int i = 0; i < used; ++i) choices[i].weight /= total;
  for (int i = 0; args.scales && i < used; ++i) choices[i].weight *= args.scales[choices[i].expert];
}

}  // namespace stoker::cpu::STOKER_ISA
