// How often `auto` finds the optimum of servers whose true speeds are known.
#include <array>
#include <cstdio>

#include <gtest/gtest.h>

#include "tune/simulated_lab.h"

namespace stoker::tune {
namespace {

constexpr int kSeeds = 100;
constexpr int kSide = 4;  // Settings, and values of each.
constexpr double kSampleNoise = 0.02;
constexpr std::array<const char*, kSide> kFlags = {"-a", "-b", "-c", "-d"};

using Point = std::array<int, kSide>;

// Each value but the baseline's changes the speed by 5 to 40 %, up or down. Where two settings are both in
// their upper half it changes by that much again, and where another pair, which may overlap, is high enough,
// the server crashes.
class Landscape {
 public:
  explicit Landscape(uint64_t seed) : random_(seed) {
    for (auto& setting : effects_) setting = {1, draw_effect(), draw_effect(), draw_effect()};
    interacting_ = draw_pair();
    interaction_ = draw_effect();
    crashing_ = draw_pair();
    crash_from_ = 2 + static_cast<int>(random_() % 2);
  }

  double speed(const Point& point) const {
    if (point[crashing_[0]] >= crash_from_ && point[crashing_[1]] >= 2) return 0;
    double product = point[interacting_[0]] >= 2 && point[interacting_[1]] >= 2 ? interaction_ : 1;
    for (int setting = 0; setting < kSide; ++setting) product *= effects_[setting][point[setting]];
    return product;
  }

  double best_speed() const {
    double best = 0;
    for (int code = 0; code < 256; ++code)
      best = std::max(best, speed({code & 3, code >> 2 & 3, code >> 4 & 3, code >> 6}));
    return best;
  }

 private:
  double draw_effect() {
    const double size = std::uniform_real_distribution(0.05, 0.40)(random_);
    return random_() % 2 == 0 ? 1 + size : 1 - size;
  }

  std::array<int, 2> draw_pair() {
    const auto first = static_cast<int>(random_() % kSide);
    return {first, static_cast<int>(first + 1 + random_() % (kSide - 1)) % kSide};
  }

  std::mt19937_64 random_;
  std::array<std::array<double, kSide>, kSide> effects_{};
  std::array<int, 2> interacting_{};
  std::array<int, 2> crashing_{};
  double interaction_ = 1;
  int crash_from_ = 0;
};

Sweep four_by_four() {
  Sweep sweep{.chosen_goal = Goal::kThroughput, .strategy = Strategy::kAuto};
  for (const char* flag : kFlags) {
    sweep.base.push_back({flag, 0});
    sweep.variables.push_back({flag, {1, 2, 3}});
  }
  return sweep;
}

Point point_of(const Settings& settings) {
  Point point{};
  for (int setting = 0; setting < kSide; ++setting)
    point[setting] = static_cast<int>(number_in(settings, kFlags[setting]));
  return point;
}

TEST(AutoStrategy, EndsNearTheOptimumWithinItsAllowance) {
  int near_optimum = 0;
  int most_starts = 0;
  int most_samples = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Landscape landscape(seed);
    const auto truth = [&](const Settings& settings) {
      const double speed = landscape.speed(point_of(settings));
      return speed > 0 ? running_at(speed) : crashing();
    };
    SimulatedLab lab(truth, kSampleNoise, kSeeds + seed);
    near_optimum += landscape.speed(point_of(lab.tune(four_by_four()).best)) >= 0.97 * landscape.best_speed();
    most_starts = std::max(most_starts, lab.starts);
    most_samples = std::max(most_samples, lab.samples);
  }
  std::printf("Within 3 %% of the optimum: %d of %d, with at most %d starts and %d samples\n", near_optimum,
              kSeeds, most_starts, most_samples);
  EXPECT_GE(near_optimum, kSeeds * 90 / 100);
  EXPECT_LE(most_starts, 50);
  EXPECT_LE(most_samples, 200);
}

TEST(AutoStrategy, KeepsTheBaselineWhereAllSettingsAreEqual) {
  const Sweep sweep = four_by_four();
  int kept = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SimulatedLab lab([](const Settings&) { return running_at(100); }, kSampleNoise, seed);
    kept += lab.tune(sweep).best == sweep.base;
  }
  std::printf("Kept the baseline: %d of %d\n", kept, kSeeds);
  EXPECT_GE(kept, kSeeds * 95 / 100);
}

}  // namespace
}  // namespace stoker::tune
