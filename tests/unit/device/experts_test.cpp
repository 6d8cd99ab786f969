#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "device/device_test.h"

// Routing, loading experts and mixing them.
namespace stoker {
namespace {

constexpr int kMostMixedTokens = 1500;
constexpr int kDistinctTokens = 37;  // Longer inputs repeat these, which keeps the reference quick.

struct RandomExpert {
  RandomExpert(reference::Random& random, const ExpertShape& shape)
      : gate_and_up{random.weights(shape.gate, shape.hidden, shape.width),
                    random.weights(shape.up, shape.hidden, shape.width)},
        down{random.weights(shape.down, shape.width, shape.hidden)},
        stored{gate_and_up[0].tensor, gate_and_up[1].tensor, down[0].tensor} {}

  Table apply(const Table& input, Activation activation) const {
    const Table sums = reference::multiply(input, reference::decode(gate_and_up));
    const Table hidden = reference::gate(reference::add_to_rows(sums, gate_and_up_bias), activation);
    return reference::add_to_rows(reference::multiply(hidden, reference::decode(down)), down_bias);
  }

  std::vector<float> gate_and_up_bias;
  std::vector<float> down_bias;
  reference::Weights gate_and_up[2];
  reference::Weights down[1];
  StoredExpert stored;
};

// A layer's experts, and tokens that have chosen among them.
struct Mixture {
  Mixture(reference::Random& random, const ExpertShape& expert_shape, int count, int used_count)
      : shape(expert_shape), used(used_count), input(random.whole_steps(kDistinctTokens, shape.width)) {
    for (int expert = 0; expert < count; ++expert) experts.emplace_back(random, shape);
    for (int token = 0; token < input.rows; ++token) {
      const std::vector<int32_t> order = random.shuffled(count);
      const Table weights = random.normal(1, used, 0.1F, 0.5F);
      for (int i = 0; i < used; ++i) choices.push_back({order[i], weights.numbers[i]});
    }
  }

  void add_biases(reference::Random& random) {
    const int count = static_cast<int>(experts.size());
    gate_biases = random.normal(count, shape.hidden, 5);
    up_biases = random.normal(count, shape.hidden, 5);
    down_biases = random.normal(count, shape.width, 5);
    for (int i = 0; i < count; ++i) {
      for (const Table* biases : {&gate_biases, &up_biases})
        std::ranges::copy(biases->row(i), std::back_inserter(experts[i].gate_and_up_bias));
      std::ranges::copy(down_biases.row(i), std::back_inserter(experts[i].down_bias));
    }
  }

  // Of the experts that `table` has.
  Table expected(const std::vector<ExpertWeights>& table) const {
    Table total(input.rows, shape.width);
    for (int expert = 0; expert < std::ssize(experts); ++expert) {
      std::vector<int32_t> tokens;
      std::vector<float> weights;
      for (int i = 0; i < std::ssize(choices); ++i) {
        if (choices[i].expert != expert || table[expert].gate == nullptr) continue;
        tokens.push_back(i / used);
        weights.push_back(choices[i].weight);
      }
      if (tokens.empty()) continue;
      const Table outputs = experts[expert].apply(input.pick(tokens), activation);
      for (int row = 0; row < outputs.rows; ++row) {
        float* sums = total.row(tokens[row]).data();
        for (const float output : outputs.row(row)) *sums++ += weights[row] * output;
      }
    }
    return total;
  }

  ExpertShape shape;
  int used;
  Table input;
  std::deque<RandomExpert> experts;
  std::vector<ExpertChoice> choices;
  Activation activation = Activation::kSilu;
  Table gate_biases, up_biases, down_biases;
};

std::vector<int32_t> tokens_from(int first, int count) {
  std::vector<int32_t> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = (first + i) % kDistinctTokens;
  return tokens;
}

class ExpertsTest : public DeviceTest {
 protected:
  // A CPU that only serves a GPU's absent experts is told no more than this.
  void start_for(int count, int used, int width, int hidden, int threads = 2, bool has_shared = false) {
    WorkLimits limits = {.tokens = kMostMixedTokens,
                         .inputs = std::max(width, hidden),
                         .experts = {count, used, width, hidden, size_t{1} << 20}};
    if (!on_cpu() || has_shared) {
      limits.logit_rows = 1;
      limits.outputs = limits.vocab_size = std::max(width, 2 * hidden);
      limits.weights = size_t{2} * width * hidden;
      limits.context_length = 64;
      limits.heads = {{4, 4, 64}};
    }
    start(limits, threads);
  }

  std::byte* make_places(const Mixture& mixture) {
    return poisoned(mixture.experts.size() * device().expert_bytes(mixture.shape));
  }

  // Loads every `stride`th expert; the others are absent.
  std::vector<ExpertWeights> load(const Mixture& mixture, std::byte* places, size_t stride = 1) {
    std::vector<ExpertLoad> loads;
    for (size_t i = 0; i < mixture.experts.size(); i += stride) {
      loads.push_back(
          {&mixture.experts[i].stored, places + loads.size() * device().expert_bytes(mixture.shape)});
    }
    const std::vector<ExpertWeights> loaded = device().load_experts(loads);
    std::vector<ExpertWeights> table(mixture.experts.size());
    for (size_t i = 0; i < loaded.size(); ++i) table[i * stride] = loaded[i];
    return table;
  }

  MixExpertsArgs put_args(const Mixture& mixture, const std::vector<ExpertWeights>& table,
                          const std::vector<int32_t>& tokens) {
    std::vector<ExpertChoice> choices;
    for (const int token : tokens) {
      std::copy_n(&mixture.choices[token * mixture.used], mixture.used, std::back_inserter(choices));
    }
    return {
        put_activations(mixture.input.pick(tokens)),
        {put(choices), static_cast<int>(tokens.size()), mixture.used},
        mixture.shape,
        put(table),
        static_cast<int>(table.size()),
        mixture.activation,
        {put(mixture.gate_biases.numbers), put(mixture.up_biases.numbers), put(mixture.down_biases.numbers)}};
  }

  // On the CPU, quantised weights meet hidden activations that are rounded to 8 bits, which costs up to 5 %
  // with these random blocks. StoredMatrixTest checks the same kernels without that loss.
  double tolerance_for(const ExpertShape& shape) const {
    return tolerance(info(shape.down).block_length > 1 ? 7e-2 : 1e-5, 2.5e-2);
  }

  void check(const Mixture& mixture, size_t stride, std::initializer_list<int> token_counts) {
    const ExpertShape& shape = mixture.shape;
    const std::vector<ExpertWeights> table = load(mixture, make_places(mixture), stride);
    const Table expected = mixture.expected(table);
    for (const int count : token_counts) {
      const std::vector<int32_t> tokens = tokens_from(count, count);
      EXPECT_TRUE(is_close(get(device().mix_experts(put_args(mixture, table, tokens))), expected.pick(tokens),
                           tolerance_for(shape)))
          << fmt::format("{} tokens, one in {} of {} experts present, {} x {}, {} {} {}", count, stride,
                         table.size(), shape.width, shape.hidden, info(shape.gate).name, info(shape.up).name,
                         info(shape.down).name);
    }
  }

  std::vector<ExpertChoice> route(PartialSums scores, int used, bool normalizes, const float* bias = nullptr,
                                  const float* scales = nullptr) {
    const size_t count = static_cast<size_t>(scores.rows) * used;
    auto* choices = reinterpret_cast<ExpertChoice*>(poisoned(count * sizeof(ExpertChoice)));
    device().route({scores, normalizes, {choices, scores.rows, used}, bias, scales});
    return get(choices, count);
  }
};

STOKER_TEST_ON_ALL_DEVICES(ExpertsTest);

void expect_likeliest(std::span<const float> scores, std::span<const ExpertChoice> choices, bool normalizes) {
  const std::vector<TokenId> ranking = reference::ranking(scores);
  const std::vector<double> logs = reference::log_softmax(scores);
  double chosen_mass = 0;
  for (size_t i = 0; i < choices.size(); ++i) chosen_mass += std::exp(logs[ranking[i]]);
  for (size_t i = 0; i < choices.size(); ++i) {
    ASSERT_EQ(choices[i].expert, ranking[i]) << "choice " << i;
    ASSERT_NEAR(choices[i].weight, std::exp(logs[ranking[i]]) / (normalizes ? chosen_mass : 1), 1e-5);
  }
}

TEST_P(ExpertsTest, RoutesToTheLikeliestWithTiesByNumber) {
  for (const auto& [count, used] : {std::pair{8, 2}, {128, 8}, {60, 4}, {3, 3}}) {
    start_for(count, used, 256, 256);
    Table scores = random_.normal(kDistinctTokens, count, 2);
    std::ranges::fill(scores.row(1), -3);
    scores.row(2)[count - 1] = 200;
    for (const SumsForm form : kSumsForms) {
      for (const bool normalizes : {false, true}) {
        const std::vector<ExpertChoice> choices = route(put_sums(scores, form), used, normalizes);
        for (int token = 0; token < scores.rows; ++token) {
          SCOPED_TRACE(testing::Message() << "token " << token << ", " << count << " experts, " << form);
          expect_likeliest(scores.row(token), std::span(choices).subspan(token * used, used), normalizes);
        }
      }
    }
  }
}

TEST_P(ExpertsTest, RoutesWithABiasAndScalesTheWeights) {
  start_for(60, 4, 256, 256);
  const Table scores = random_.normal(5, 60);
  const Table bias = random_.normal(1, 60);
  const Table scales = random_.normal(1, 60, 0.2F, 2);
  const Table biased = reference::add_to_rows(scores, bias.numbers);
  std::vector<ExpertChoice> choices =
      route(put_sums(scores), 4, true, put(bias.numbers), put(scales.numbers));
  for (ExpertChoice& choice : choices) choice.weight /= scales.numbers.at(choice.expert);
  for (int token = 0; token < scores.rows; ++token)
    expect_likeliest(biased.row(token), std::span(choices).subspan(token * 4, 4), true);
}

TEST_P(ExpertsTest, MixesWithBiasesAndOtherActivations) {
  start_for(5, 3, 288, 200);
  for (const Activation activation : {Activation::kGeluTanh, Activation::kClampedSwiglu}) {
    Mixture mixture(random_, {288, 200, DType::kQ8_0, DType::kQ8_0, DType::kBF16}, 5, 3);
    mixture.activation = activation;
    mixture.add_biases(random_);
    for (const size_t stride : {1, 2}) check(mixture, stride, {1, 2, 20, 200});
  }
}

TEST_P(ExpertsTest, RoutesBrokenScoresToDistinctValidExperts) {
  start_for(60, 4, 256, 256);
  Table scores = random_.normal(4, 60);
  std::ranges::fill(scores.row(0), NAN);
  std::ranges::fill(scores.row(1), -INFINITY);
  std::ranges::fill(scores.row(2).first(58), NAN);
  scores.row(3)[7] = scores.row(3)[9] = INFINITY;
  const std::vector<ExpertChoice> choices = route(put_sums(scores), 4, true);
  for (int token = 0; token < scores.rows; ++token) {
    const auto own = std::span(choices).subspan(token * 4, 4);
    for (const ExpertChoice& choice : own) {
      EXPECT_TRUE(choice.expert >= 0 && choice.expert < 60) << choice.expert;
      EXPECT_EQ(std::ranges::count(own, choice.expert, &ExpertChoice::expert), 1);
    }
  }
}

TEST_P(ExpertsTest, MixesEveryType) {
  start_for(3, 2, 256, 256);
  for (const DType type : supported_dtypes())
    check({random_, {256, 256, type, type, type}, 3, 2}, 1, {1, 20});
}

TEST_P(ExpertsTest, MixesTwoOfEight) {
  start_for(8, 2, 512, 256);
  check({random_, {512, 256, DType::kQ4_K, DType::kQ4_K, DType::kQ6_K}, 8, 2}, 1, {1, 3, 20, 200});
  check({random_, {256, 96, DType::kQ4_K, DType::kQ6_K, DType::kQ5_0}, 8, 2}, 1, {1, 3, 20, 200, 1500});
}

TEST_P(ExpertsTest, MixesEightOfManyWithMostAbsent) {
  start_for(128, 8, 256, 160);
  const Mixture mixture(random_, {256, 160, DType::kQ4_K, DType::kQ4_K, DType::kQ8_0}, 128, 8);
  check(mixture, 1, {1, 3, 20, 200});
  check(mixture, 5, {1, 3, 20, 200, 1500});
  check(mixture, 128, {1, 3, 200});  // Most tokens find none of theirs.
}

TEST_P(ExpertsTest, MixesRaggedShapes) {
  start_for(5, 3, 288, 200);
  check({random_, {288, 200, DType::kQ8_0, DType::kF16, DType::kF32}, 5, 3}, 1, {1, 3, 20, 200});
  check({random_, {200, 32, DType::kF32, DType::kF16, DType::kQ4_1}, 5, 3}, 2, {1, 3, 20, 200});
  check({random_, {96, 72, DType::kBF16, DType::kBF16, DType::kBF16}, 4, 1}, 1, {1, 3, 20, 200});
}

// CUDA shares a deep matrix out between more warps.
TEST_P(ExpertsTest, MixesDeepExperts) {
  start_for(3, 2, 96, 3200);
  for (const int hidden : {1120, 2880, 3200})
    check({random_, {96, hidden, DType::kQ8_0, DType::kQ8_0, DType::kBF16}, 3, 2}, 1, {1, 2});
}

TEST_P(ExpertsTest, MixesAtThePublishedSize) {
  if (on_cpu()) GTEST_SKIP() << "the CPU's kernels are the same at any size";
  start_for(16, 8, 2048, 768);
  check({random_, {2048, 768, DType::kQ4_K, DType::kQ4_K, DType::kQ6_K}, 16, 8}, 1, {1, 3, 20, 200, 1500});
}

// Nothing waits between the calls, as when experts stream through a GPU.
TEST_P(ExpertsTest, LoadsIntoAPlaceThatWasJustUsed) {
  start_for(8, 2, 256, 256);
  const ExpertShape shape = {256, 256, DType::kQ4_K, DType::kQ4_K, DType::kQ6_K};
  const Mixture first(random_, shape, 8, 2);
  const Mixture second(random_, shape, 8, 2);
  const std::vector<int32_t> tokens = tokens_from(0, 200);
  std::byte* places = make_places(first);
  const std::vector<ExpertWeights> first_table = load(first, places);
  const Buffer staging = device().allocate_staging(sizeof(float) * first.used * tokens.size() * shape.width);

  const PartialSums sums = device().mix_experts(put_args(first, first_table, tokens));
  const size_t bytes = stored_bytes(sums.type, int64_t{sums.parts} * sums.rows * sums.columns);
  device().download(staging.get(), sums.data, bytes);
  const std::vector<ExpertWeights> second_table = load(second, places);
  EXPECT_TRUE(is_close(get(device().mix_experts(put_args(second, second_table, tokens))),
                       second.expected(second_table).pick(tokens), tolerance_for(shape)));
  EXPECT_TRUE(is_close(reference::add_up({staging.get(), bytes}, sums.type, sums.rows, sums.columns),
                       first.expected(first_table).pick(tokens), tolerance_for(shape)));
}

// The mixture follows the routing at once, since a GPU starts the shared expert beside it.
TEST_P(ExpertsTest, AddsTheSharedExpert) {
  constexpr int kExperts = 8;
  const ExpertShape shape = {1024, 512, DType::kQ4_K, DType::kQ4_K, DType::kQ6_K};
  start_for(kExperts, 3, shape.width, shape.hidden, /*threads=*/2, /*has_shared=*/true);
  Mixture mixture(random_, shape, kExperts, 3);
  const RandomExpert shared(random_, shape);
  const reference::Weights router_weights[] = {random_.weights(DType::kBF16, kExperts, shape.width)};
  const Table scale = random_.normal(1, shape.width, 0.01F);
  const Matrix& router = put_matrix(router_weights);
  const SharedExpert loaded{
      &put_matrix(shared.gate_and_up), &put_matrix(shared.down), put(scale.numbers), {}};
  const Table of_shared = shared.apply(mixture.input, Activation::kSilu);
  const Table scale_sums = reference::multiply(mixture.input, scale);
  mixture.choices = route(device().multiply(put_activations(mixture.input), router), mixture.used, true);

  std::byte* places = make_places(mixture);
  for (const int stride : {1, 2, 0}) {
    const auto table = stride > 0 ? load(mixture, places, stride) : std::vector<ExpertWeights>(kExperts);
    const auto mix = [&](const std::vector<int32_t>& tokens) {
      MixExpertsArgs args = put_args(mixture, table, tokens);
      const int rows = args.input.rows;
      const View<ExpertChoice> choices{put(std::vector<ExpertChoice>(tokens.size() * mixture.used)), rows,
                                       mixture.used};
      args.choices = {choices.data, rows, mixture.used};
      args.shared = loaded;
      args.shared->hidden = poisoned(rows, shape.hidden);
      device().route({device().multiply(args.input, router), true, choices});
      return get(device().mix_experts(args));
    };
    Table expected = mixture.expected(table);
    for (int i = 0; i < std::ssize(expected.numbers); ++i)
      expected.numbers[i] += reference::sigmoid(scale_sums.numbers[i / shape.width]) * of_shared.numbers[i];
    const Table whole = mix(tokens_from(0, kDistinctTokens));
    for (const int count : {1, 2, 3, 300}) {
      SCOPED_TRACE(fmt::format("{} tokens, stride {}", count, stride));
      const std::vector<int32_t> tokens = tokens_from(count, count);
      const Table found = mix(tokens);
      EXPECT_TRUE(is_close(found, expected.pick(tokens), tolerance_for(shape)));
      EXPECT_TRUE(!is_batch_invariant() || found == whole.pick(tokens));
    }
  }
}

TEST_P(ExpertsTest, GivesEachTokenTheSameBitsInAnyBatch) {
  if (!is_batch_invariant()) GTEST_SKIP() << "not promised";
  // The last two are too deep for a GPU's warps to fetch a row at once.
  for (const ExpertShape& shape : {ExpertShape{1024, 224, DType::kQ4_K, DType::kBF16, DType::kQ8_0},
                                   ExpertShape{2560, 96, DType::kQ4_K, DType::kQ4_K, DType::kQ8_0},
                                   ExpertShape{96, 3200, DType::kQ8_0, DType::kQ8_0, DType::kQ8_0}}) {
    const Mixture mixture(random_, shape, 6, 3);
    const auto mix = [&](const std::vector<int32_t>& tokens, int threads) {
      start_for(6, 3, shape.width, shape.hidden, threads);
      return get(device().mix_experts(put_args(mixture, load(mixture, make_places(mixture)), tokens)));
    };
    const Table whole = mix(tokens_from(0, kDistinctTokens), 1);
    for (const int count : {1, 2, 3, 7, 16, 600}) {
      const std::vector<int32_t> tokens = tokens_from(count, count);
      EXPECT_TRUE(mix(tokens, 5) == whole.pick(tokens)) << count << " tokens, " << shape.width << " wide";
    }
  }
}

// A CPU that leaves dense weights in the file.
class StoredMatrixTest : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!on_cpu()) GTEST_SKIP() << "only the CPU computes from the file's layout";
  }

  void start_stored(int threads = 2) {
    start({.tokens = 70, .logit_rows = 70, .inputs = 768, .outputs = 108, .vocab_size = 108}, threads,
          CpuLayout::kStored);
  }

  static int ragged_inputs(DType type) {
    return is_plain_float(type) ? 203 : round_up(608, column_multiple(type));
  }
};

STOKER_TEST_ON_ALL_DEVICES(StoredMatrixTest);

// The inputs survive quantisation, so only the rounding of sums is left.
TEST_P(StoredMatrixTest, MultipliesAndEmbedsEveryTypeWithoutACopy) {
  start_stored();
  for (const DType type : supported_dtypes()) {
    SCOPED_TRACE(info(type).name);
    const reference::Weights weights[] = {random_.weights(type, 37, ragged_inputs(type))};
    const WeightView parts[] = {WeightView::of(weights[0].tensor)};
    EXPECT_EQ(device().matrix_bytes(parts), 0U);
    const Matrix& matrix = put_matrix(weights);
    const Table decoded = reference::decode(weights);
    const Table input = random_.whole_steps(15, matrix.inputs());
    EXPECT_TRUE(is_close(get(device().multiply(put_activations(input), matrix)),
                         reference::multiply(input, decoded), 1e-5));
    const std::vector<TokenId> tokens = {36, 0, 17};
    const View<float> residual = put_floats(Table(3, matrix.inputs()));
    device().embed({&matrix, put(tokens), nullptr, residual});
    EXPECT_TRUE(get(residual) == decoded.pick(tokens));
  }
}

TEST_P(StoredMatrixTest, MultipliesPartsOfMixedTypes) {
  start_stored();
  const reference::Weights weights[] = {
      random_.weights(DType::kQ4_K, 40, 256), random_.weights(DType::kQ4_K, 24, 256),
      random_.weights(DType::kBF16, 9, 256), random_.weights(DType::kQ5_0, 35, 256)};
  const Table input = random_.whole_steps(70, 256);
  EXPECT_TRUE(is_close(get(device().multiply(put_activations(input), put_matrix(weights))),
                       reference::multiply(input, reference::decode(weights)), 1e-5));
}

TEST_P(StoredMatrixTest, GivesEachTokenTheSameBitsInAnyBatch) {
  for (const DType type : supported_dtypes()) {
    const reference::Weights weights[] = {random_.weights(type, 37, ragged_inputs(type))};
    const Table input = random_.normal(15, ragged_inputs(type));
    start_stored(1);
    const Table whole = get(device().multiply(put_activations(input), put_matrix(weights)));
    start_stored(3);
    const Matrix& matrix = put_matrix(weights);
    for (const int rows : {1, 2, 7}) {
      EXPECT_TRUE(get(device().multiply(put_activations(input.slice(rows, rows)), matrix)) ==
                  whole.slice(rows, rows))
          << rows << " rows of " << info(type).name;
    }
  }
}

}  // namespace
}  // namespace stoker
