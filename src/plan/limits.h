#pragma once

namespace stoker {

// Keeps every count of rows times a row's width within an int.
constexpr int kMostStepTokens = 32768;
constexpr int kMostSequences = 4096;

// Speed is not worth a context that is shorter than this, where a longer one could be had.
constexpr int kContextBeforeSpeed = 32768;

}  // namespace stoker
