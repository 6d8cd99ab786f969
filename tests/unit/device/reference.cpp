#include "device/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "formats/blocks.h"
#include "formats/half.h"

namespace stoker::reference {
namespace {

double dot(std::span<const float> a, std::span<const float> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{}, std::multiplies<double>{});
}

void normalize_in_place(std::span<float> row, const float* weight, float epsilon) {
  const double scale = 1 / std::sqrt(dot(row, row) / row.size() + epsilon);
  for (size_t i = 0; i < row.size(); ++i) row[i] = row[i] * scale * (weight ? weight[i] : 1);
}

void store_number(float number, DType type, std::byte* to) {
  if (type == DType::kF32) {
    std::memcpy(to, &number, sizeof(number));
  } else {
    const uint16_t bits = type == DType::kF16 ? float_to_half(number) : float_to_bf16(number);
    std::memcpy(to, &bits, sizeof(bits));
  }
}

// Gives a block of random bits scales that make its weights about 0.05 in size.
template <typename Block, typename Normal>
void set_scales(Block& block, const Normal& normal) {
  if constexpr (std::is_same_v<Block, BlockMXFP4>) {
    block.scale_e8m0 = 119 + block.scale_e8m0 % 4;
  } else if constexpr (std::is_same_v<Block, BlockNVFP4>) {
    for (uint8_t& scale : block.scales_e4m3) scale %= 20;
  } else if constexpr (requires { block.scale_float; }) {
    block.scale_float = 5e-4F * normal();
    for (uint8_t& code : block.codes) code -= (code & 0x7f) == 0x7f ? 1 : 0;
  } else if constexpr (requires { block.zero(); }) {
    block.scale_and_zero = Block::join(0.1F / (1 << Block::kBits) * normal(), block.zero());
  } else if constexpr (std::is_same_v<Block, BlockIQ1_M>) {
    for (int half = float_to_half(0.004F * normal()); uint16_t& scales : block.scales)
      scales = (scales & 0xfff) | std::exchange(half, half >> 4) << 12;
  } else {
    // Small enough that some scales of the K types are subnormal, as in real files.
    const int levels = Block::kLookup && Block::kBits == 4 ? 256 : 1 << Block::kBits;
    const float size = (Block::kLength < 256 ? 0.1F : 0.004F) / levels / Block::kUnit;
    block.scale_half = float_to_half(size * normal());
    if constexpr (Block::kHasMin) block.min_half = float_to_half(size * (1 << Block::kBits) / 2 * normal());
  }
}

}  // namespace

Table::Table(int row_count, int column_count)
    : rows(row_count), columns(column_count), numbers(static_cast<size_t>(rows) * columns) {}

std::span<float> Table::row(int index) {
  return std::span(numbers).subspan(ptrdiff_t{index} * columns, columns);
}

std::span<const float> Table::row(int index) const {
  return std::span(numbers).subspan(ptrdiff_t{index} * columns, columns);
}

Table Table::pick(std::span<const int32_t> indices) const {
  Table picked(static_cast<int>(indices.size()), columns);
  for (int i = 0; i < picked.rows; ++i) std::ranges::copy(row(indices[i]), picked.row(i).begin());
  return picked;
}

Table Table::slice(int first_row, int row_count) const {
  std::vector<int32_t> indices(row_count);
  std::iota(indices.begin(), indices.end(), first_row);
  return pick(indices);
}

float Random::next_normal() {
  const uint64_t bits = engine_();
  float sum = 0;
  for (int shift = 0; shift < 64; shift += 16) sum += static_cast<float>(bits >> shift & 0xffff) / 0xffff;
  return (sum - 2) * std::sqrt(3.0F);
}

Table Random::normal(int rows, int columns, float deviation, float mean) {
  Table table(rows, columns);
  for (float& number : table.numbers) number = bf16_to_float(float_to_bf16(mean + deviation * next_normal()));
  return table;
}

Table Random::whole_steps(int rows, int columns) {
  Table table(rows, columns);
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < columns; ++i) {
      const int steps = i % 32 == row % 32 ? 127 : static_cast<int>(engine_() % 255) - 127;
      table.row(row)[i] = std::ldexp(static_cast<float>(steps), (row + i / 256) % 3 - 7);
    }
  }
  return table;
}

Weights Random::weights(DType type, int rows, int columns) {
  Weights weights;
  std::vector<std::byte>& bytes = weights.storage;
  bytes.resize(stored_bytes(type, int64_t{rows} * columns));
  weights.tensor = {.name = "weights", .type = type, .shape = {rows, columns}, .bytes = bytes};
  if (type == DType::kF8E4M3) {  // Below 0.25.
    for (std::byte& number : bytes) number = static_cast<std::byte>(engine_() % 40 | (engine_() & 0x80));
    return weights;
  }
  if (info(type).block_length == 1) {
    const size_t size = info(type).block_bytes;
    for (size_t at = 0; at < bytes.size(); at += size) store_number(0.05F * next_normal(), type, &bytes[at]);
    return weights;
  }
  for (size_t at = 0; at < bytes.size(); at += 2) {
    const uint64_t bits = engine_();
    std::memcpy(&bytes[at], &bits, std::min<size_t>(2, bytes.size() - at));
  }
  visit_block_type(type, [&]<typename Block>(std::type_identity<Block>) {
    for (Block& block : std::span(reinterpret_cast<Block*>(bytes.data()), bytes.size() / sizeof(Block)))
      set_scales(block, [&] { return next_normal(); });
  });
  return weights;
}

std::vector<int32_t> Random::shuffled(int count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, engine_);
  return numbers;
}

std::vector<std::byte> encode(const Table& table, DType type) {
  const size_t size = info(type).block_bytes;
  std::vector<std::byte> bytes(table.numbers.size() * size);
  for (size_t i = 0; i < table.numbers.size(); ++i) store_number(table.numbers[i], type, &bytes[i * size]);
  return bytes;
}

Table add_up(std::span<const std::byte> parts, DType type, int rows, int columns) {
  Table total(rows, columns);
  Table part(rows, columns);
  for (size_t at = 0; at < parts.size(); at += stored_bytes(type, int64_t{rows} * columns)) {
    stoker::decode(type, &parts[at], part.numbers);
    total = add(total, part);
  }
  return total;
}

std::string mismatch(const Table& actual, const Table& expected, double tolerance) {
  if (actual.rows != expected.rows || actual.columns != expected.columns) {
    return fmt::format("got {} x {}, expected {} x {}", actual.rows, actual.columns, expected.rows,
                       expected.columns);
  }
  std::string report;
  int wrong_rows = 0;
  for (int row = 0; row < actual.rows; ++row) {
    const auto got = actual.row(row);
    const auto wanted = expected.row(row);
    const double norm = std::sqrt(dot(wanted, wanted));
    const double typical = norm / std::sqrt(actual.columns);
    double squares = 0;
    int far_off = 0;
    int shown = 0;
    for (int i = 0; i < actual.columns; ++i) {
      const double error = std::abs(double{got[i]} - wanted[i]);
      squares += error * error;
      if (!(error <= 6 * tolerance * (typical + std::abs(wanted[i]))) && far_off++ == 0) shown = i;
    }
    if (far_off == 0 && std::sqrt(squares) <= tolerance * norm) continue;
    if (++wrong_rows > 3) continue;
    report +=
        fmt::format("\n  row {}: relative error {:.3g}; {} columns far off; column {} is {}, expected {}",
                    row, std::sqrt(squares) / norm, far_off, shown, got[shown], wanted[shown]);
  }
  if (wrong_rows == 0) return "";
  return fmt::format("{} rows of {} x {} miss the tolerance {}{}", wrong_rows, actual.rows, actual.columns,
                     tolerance, report);
}

Table decode(std::span<const Weights> parts) {
  Table table;
  for (const Weights& part : parts) {
    const std::vector<float> numbers = stoker::decode(part.tensor);
    table.numbers.insert(table.numbers.end(), numbers.begin(), numbers.end());
    table.rows += static_cast<int>(part.tensor.rows());
    table.columns = static_cast<int>(part.tensor.columns());
  }
  return table;
}

Table multiply(const Table& input, const Table& weights) {
  Table out(input.rows, weights.rows);
  for (int output = 0; output < weights.rows; ++output) {
    for (int row = 0; row < input.rows; ++row)
      out.row(row)[output] = dot(input.row(row), weights.row(output));
  }
  return out;
}

Table add(const Table& a, const Table& b) {
  Table sum = a;
  std::ranges::transform(a.numbers, b.numbers, sum.numbers.begin(), std::plus{});
  return sum;
}

Table add_to_rows(Table rows, std::span<const float> bias) {
  for (size_t i = 0; !bias.empty() && i < rows.numbers.size(); ++i) rows.numbers[i] += bias[i % bias.size()];
  return rows;
}

Table normalize(Table rows, std::span<const float> weight, float epsilon) {
  for (int row = 0; row < rows.rows; ++row) normalize_in_place(rows.row(row), weight.data(), epsilon);
  return rows;
}

Table gate(const Table& gate_and_up, Activation activation) {
  const auto gated = [&](double x, double up) {
    if (activation == Activation::kSilu) return x / (1 + std::exp(-x)) * up;
    if (activation == Activation::kClampedSwiglu)
      return std::min(x, 7.0) * sigmoid(1.702 * std::min(x, 7.0)) * (std::clamp(up, -7.0, 7.0) + 1);
    return up * x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  };
  Table out(gate_and_up.rows, gate_and_up.columns / 2);
  for (int row = 0; row < out.rows; ++row) {
    const auto in = gate_and_up.row(row);
    for (int i = 0; i < out.columns; ++i) out.row(row)[i] = gated(in[i], in[out.columns + i]);
  }
  return out;
}

Table rotate(Table qkv, const RotateAndStoreArgs& args, RopeOffsets (*offsets)(int row)) {
  const auto [heads, kv_heads, dim] = args.shape;
  const bool adjacent = args.pairing == RopePairing::kAdjacent;
  for (int position = 0; position < qkv.rows; ++position) {
    const auto row = qkv.row(position);
    for (int i = 0; args.bias && i < qkv.columns; ++i) row[i] += args.bias[i];
    for (int head = 0; head < heads + kv_heads; ++head) {
      const float* norm = head < heads ? args.query_norm : args.key_norm;
      if (norm) normalize_in_place(row.subspan(head * dim, dim), norm, args.epsilon);
    }
    for (int head = heads + kv_heads; args.normalizes_values && head < heads + 2 * kv_heads; ++head)
      normalize_in_place(row.subspan(head * dim, dim), nullptr, args.epsilon);
    const RopeOffsets moved = offsets ? offsets(position) : RopeOffsets{};
    std::vector<int> positions(args.rotated_pairs, position + moved.time);
    for (int i = 0; i < args.sections.rows; ++i) positions.at(3 * i + 1) = position + moved.row;
    for (int i = 0; i < args.sections.columns; ++i) positions.at(3 * i + 2) = position + moved.column;
    for (int pair = 0; pair < args.rotated_pairs; ++pair) {
      const double angle = static_cast<float>(positions[pair]) * args.frequencies[pair];
      const double cosine = std::cos(angle) * args.magnitude;
      const double sine = std::sin(angle) * args.magnitude;
      for (int head = 0; head < heads + kv_heads; ++head) {
        float& x = row[head * dim + (adjacent ? 2 * pair : pair)];
        float& y = row[head * dim + (adjacent ? 2 * pair + 1 : pair + args.rotated_pairs)];
        std::tie(x, y) = std::pair(x * cosine - y * sine, x * sine + y * cosine);
      }
    }
  }
  return qkv;
}

Table attend(const Table& rotated, int rows, HeadShape shape, int window, std::span<const float> sinks) {
  const int dim = shape.head_dim;
  const auto head_at = [&](int position, int head) { return rotated.row(position).subspan(head * dim, dim); };
  Table out(rows, shape.heads * dim);
  for (int row = 0; row < rows; ++row) {
    const int end = rotated.rows - rows + row + 1;
    const int begin = window > 0 ? std::max(0, end - window) : 0;
    for (int head = 0; head < shape.heads; ++head) {
      const int key_head = shape.heads + head / (shape.heads / shape.kv_heads);
      std::vector<float> scores;
      for (int seen = begin; seen < end; ++seen) {
        scores.push_back(dot(head_at(end - 1, head), head_at(seen, key_head)) / std::sqrt(dim));
      }
      if (!sinks.empty()) scores.push_back(sinks[head]);
      const std::vector<double> logprobs = log_softmax(scores);
      std::vector<double> sums(dim);
      for (int seen = begin; seen < end; ++seen) {
        const double weight = std::exp(logprobs[seen - begin]);
        const auto value = head_at(seen, key_head + shape.kv_heads);
        for (int i = 0; i < dim; ++i) sums[i] += weight * value[i];
      }
      std::ranges::copy(sums, out.row(row).begin() + head * dim);
    }
  }
  return out;
}

std::pair<Table, Table> split_gates(const Table& qkv, HeadShape shape) {
  Table gates(0, shape.heads * shape.head_dim);
  Table rest(0, qkv.columns - gates.columns);
  gates.rows = rest.rows = qkv.rows;
  for (size_t i = 0; i < qkv.numbers.size(); ++i) {
    const int run = static_cast<int>(i % qkv.columns) / shape.head_dim;
    (run < 2 * shape.heads && run % 2 == 1 ? gates : rest).numbers.push_back(qkv.numbers[i]);
  }
  return {rest, gates};
}

Table gated_delta_rule(const Table& projected, const GatedDeltaRuleArgs& args) {
  const DeltaNetShape& shape = args.shape;
  const auto convolve = [&](int row, int first_column, int count) {
    std::vector<double> out(count);
    for (int i = 0; i < count; ++i) {
      for (int age = 0; age < std::min(kConvolutionTaps, row + 1); ++age) {
        out[i] += projected.row(row - age)[first_column + i] *
                  args.convolution[(first_column + i + 1) * kConvolutionTaps - 1 - age];
      }
      out[i] *= sigmoid(out[i]);
    }
    return out;
  };
  const auto inner = [](const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };

  Table out(projected.rows, shape.value_width());
  for (int head = 0; head < shape.value_heads; ++head) {
    const int group = shape.value_heads / shape.key_heads;
    const int key_head = shape.order == HeadOrder::kTiled ? head % shape.key_heads : head / group;
    std::vector state(shape.value_dim, std::vector<double>(shape.key_dim));
    for (int row = 0; row < out.rows; ++row) {
      const auto query = convolve(row, key_head * shape.key_dim, shape.key_dim);
      const auto key = convolve(row, (shape.key_heads + key_head) * shape.key_dim, shape.key_dim);
      const auto value = convolve(row, 2 * shape.key_width() + head * shape.value_dim, shape.value_dim);
      const auto scalars = projected.row(row).last(2 * shape.value_heads);
      const double step =
          std::log1p(std::exp(double{scalars[shape.value_heads + head]} + args.dt_bias[head]));
      const double decay = std::exp(args.decay_rates[head] * step);
      const double key_length = std::sqrt(inner(key, key) + 1e-6);
      const double query_length = std::sqrt(shape.key_dim * (inner(query, query) + 1e-6));
      const auto result = out.row(row).subspan(head * shape.value_dim, shape.value_dim);
      for (int i = 0; i < shape.value_dim; ++i) {
        const double change = sigmoid(scalars[head]) * (value[i] - decay * inner(state[i], key) / key_length);
        for (int j = 0; j < shape.key_dim; ++j)
          state[i][j] = decay * state[i][j] + change * key[j] / key_length;
        result[i] = inner(state[i], query) / query_length;
      }
      normalize_in_place(result, args.norm, args.epsilon);
      const auto gates = projected.row(row).subspan(shape.convolved_width() + head * shape.value_dim);
      for (int i = 0; i < shape.value_dim; ++i)
        result[i] *= (args.has_sigmoid_gate ? 1 : gates[i]) * sigmoid(gates[i]);
    }
  }
  return out;
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

std::vector<double> log_softmax(std::span<const float> logits) {
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  const double log_total = largest + std::log(total);
  std::vector<double> logprobs(logits.begin(), logits.end());
  for (double& logprob : logprobs) logprob -= log_total;
  return logprobs;
}

std::vector<TokenId> ranking(std::span<const float> logits) {
  std::vector<TokenId> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::sort(tokens, {}, [&](TokenId token) { return std::pair(-logits[token], token); });
  return tokens;
}

std::vector<double> distribution(std::span<const float> logits, const SamplingParams& params) {
  std::vector<TokenId> kept = ranking(logits);
  const double largest = logits[kept.front()];
  const auto weight = [&](TokenId token) { return std::exp((logits[token] - largest) / params.temperature); };
  const auto total = [&] {
    return std::transform_reduce(kept.begin(), kept.end(), 0.0, std::plus{}, weight);
  };
  std::erase_if(kept, [&](TokenId token) { return weight(token) < params.min_p; });
  if (params.top_k > 0 && params.top_k < std::ssize(kept)) kept.resize(params.top_k);
  size_t count = 0;
  for (double rest = params.top_p * total(); count < kept.size() && (rest > 0 || count == 0); ++count)
    rest -= weight(kept[count]);
  kept.resize(count);
  std::vector<double> probabilities(logits.size());
  const double sum = total();
  for (const TokenId token : kept) probabilities[token] = weight(token) / sum;
  return probabilities;
}

}  // namespace stoker::reference
