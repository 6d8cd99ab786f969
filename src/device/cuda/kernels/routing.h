#pragma once

#include "device/cuda/runtime.h"

// Chooses experts, and sorts the pairs of a token and one of its choices by expert, so that each expert's
// product reads consecutive rows.
namespace stoker::cuda {

constexpr int kMaxExperts = 1024;

// Consecutive sorted rows of one expert. The tiles after the last have no rows.
struct ExpertTile {
  ExpertWeights weights;
  int first_row;
  int rows;
  int expert;
};

// Where the result of a sorted row goes, and how much it counts.
struct RowDestination {
  int row;  // choice * tokens + token
  float weight;
};

struct Grouping {
  int tile_rows;
  int tile_count;                // Enough for any choices.
  ExpertTile* tiles;             // [tile_count]
  RowDestination* destinations;  // [sorted rows]
  int32_t* sorted_rows;          // [tokens, used]; negative where the expert is absent
};

void route(const Queue& queue, const RouteArgs& args);

// Writes the grouping, and each pair's input to `sorted`. The pairs of absent experts get zeros in `results`,
// and the sums of a `shared` expert become its last part.
void group(const Queue& queue, const MixExpertsArgs& args, const PartialSums& shared,
           const Grouping& grouping, void* sorted, void* results);

}  // namespace stoker::cuda
