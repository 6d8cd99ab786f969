#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "base/kv_type.h"
#include "base/multimodal_rope.h"
#include "base/recurrence.h"
#include "base/sampling.h"
#include "device/view.h"
#include "formats/rope_pairing.h"

// The arguments of Device's operations. Every pointer is to device memory. Whatever is not behind a pointer
// is frozen in a graph.
namespace stoker {

// Weights in a device's own layout, [outputs, inputs].
class Matrix {
 public:
  Matrix(int outputs, int inputs) : outputs_(outputs), inputs_(inputs) {}
  virtual ~Matrix() = default;

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }

 private:
  int outputs_;
  int inputs_;
};

// Tokens that the host has not seen yet lie in a table on the device, which starts with each slot's last
// token. In a list of tokens, this stands for the one at a place of that table.
constexpr TokenId token_reference(int place) { return -1 - place; }

constexpr TokenId resolve_token(TokenId listed, const TokenId* token_table) {
  return listed >= 0 ? listed : token_table[token_reference(listed)];
}

struct EmbedArgs {
  const Matrix* table;    // [vocab, width]
  const TokenId* tokens;  // [tokens], ids or references
  const TokenId* token_table;
  View<float> residual;  // [tokens, width], written
  float scale = 1;
  TokenId first_token = 0;  // That of the table's first row. Tokens that the table lacks get zeros.
};

// What some models do to a block's output on its way into the residual stream. Each step may be null.
//   residual = (residual + rms_norm(output + bias) * norm) * scale
struct Epilogue {
  const float* bias = nullptr;  // [width]
  const float* norm = nullptr;  // [width]
  float epsilon = 0;
  const float* scale = nullptr;  // One number.

  constexpr bool is_empty() const { return !bias && !norm && !scale; }
};

// residual += addend; out = rms_norm(residual) * weight
struct NormalizeArgs {
  View<float> residual;  // [tokens, width]; without data, the addend is normalised alone
  PartialSums addend;    // [tokens, width], or no data
  const float* weight;   // [width]
  float epsilon;
  // If set, out's row i comes from row picked_rows[i], the other rows are skipped, and the residual is
  // left as it was.
  const int32_t* picked_rows;
  Activations out;
  // It needs a residual and an addend. With it, `weight` and the data of `out` may be null: then only the
  // residual changes.
  Epilogue epilogue{};
};

// residual = out = layer_norm(residual + addend + addend_bias) * weight + bias
struct LayerNormArgs {
  View<float> residual;      // [tokens, width]
  PartialSums addend;        // [tokens, width], or no data
  const float* addend_bias;  // [width], or null. It counts even without an addend.
  const float* weight;       // [width]
  const float* bias;         // [width]
  float epsilon;
  const int32_t* picked_rows;  // As in NormalizeArgs.
  Activations out;
  bool is_pre_norm = false;  // Then the residual becomes the sum, and only `out` is normalised.
};

enum class Nonlinearity { kNone, kGelu, kGeluTanh, kTanh };  // The first GELU is the exact one, with erf.

// out = nonlinearity(sums + bias)
struct AddBiasArgs {
  PartialSums sums;   // [tokens, outputs]
  const float* bias;  // [outputs], or null
  Nonlinearity nonlinearity;
  Activations out;  // [tokens, outputs]
};

// out = nonlinearity(input * weights^T + bias)
struct LinearArgs {
  Activations input;
  const Matrix* weights;
  const float* bias;  // [outputs], or null
  Nonlinearity nonlinearity;
  Activations out;  // [tokens, outputs]
};

struct RowMove {
  int32_t from;
  int32_t to;  // Negative: nothing moves.
};

// Copies rows of sums into a table of floats, or adds them to it.
struct CopyRowsArgs {
  PartialSums from;
  View<float> to;  // As wide as `from`.
  bool adds = false;
  const RowMove* moves =
      nullptr;  // [move_count], no two to the same row. If null, each row keeps its number.
  int move_count = 0;
  const int32_t* picked_rows = nullptr;  // If set, a move starts from the row that this lists at its `from`.

  constexpr int rows() const { return moves ? move_count : from.rows; }

  [[gnu::always_inline]] constexpr RowMove move(int index) const {
    const RowMove listed = moves ? moves[index] : RowMove{index, index};
    return {picked_rows && listed.to >= 0 ? picked_rows[listed.from] : listed.from, listed.to};
  }
};

// A model's residual streams, for the same tokens.
struct ResidualStreams {
  float* data = nullptr;
  ptrdiff_t stride = 0;  // Floats from one stream to the next.
  int count = 0;
  int rows = 0;
  int width = 0;

  constexpr float* row(int stream, int index) const {
    return data + stream * stride + ptrdiff_t{index} * width;
  }
};

// residual[stream] += injection[stream] * addend
struct InjectArgs {
  ResidualStreams residual;
  PartialSums addend;     // [tokens, width]
  View<float> injection;  // [tokens, streams]
};

// In place: logits = cap * tanh(logits * scale / cap). Afterwards the first part holds the whole value.
struct CapLogitsArgs {
  PartialSums logits;  // [rows, vocab], floats
  float scale;
  float cap;
};

// Each is x * sigmoid(f(x)): SiLU with f(x) = x, and GELU's tanh approximation with a cubic. gpt-oss's
// clamped SwiGLU has f(x) = kSwigluAlpha * x. It keeps gate below kSwigluLimit and up within it, and then
// adds 1 to up.
enum class Activation { kSilu, kGeluTanh, kClampedSwiglu };
constexpr float kSwigluAlpha = 1.702F;
constexpr float kSwigluLimit = 7;
constexpr float kGeluLinear = 1.59576912F;  // 2 * sqrt(2 / pi)
constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// out = activation(gate) * up
struct GateArgs {
  PartialSums gate_and_up;  // [tokens, 2 * hidden]: all of gate, then all of up
  Activations out;          // [tokens, hidden]
  // If set, each row is also multiplied by sigmoid(scale . input).
  const float* scale = nullptr;  // [width]
  Activations input;             // [tokens, width]
  Activation activation = Activation::kSilu;
  // If it has data, each of its rows starts with up, and `gate_and_up` holds gate alone.
  View<const float> up{};
};

struct ExpertChoice {
  int32_t expert;
  float weight;
};

// Chooses each token's likeliest experts, ties by number, and weighs them by the softmax over all.
struct RouteArgs {
  PartialSums scores;           // [tokens, experts]
  bool normalizes;              // Scales a token's weights to a sum of 1.
  View<ExpertChoice> choices;   // [tokens, used], written, likeliest first; always distinct and valid experts
  const float* bias = nullptr;  // [experts], added to the scores
  const float* scales = nullptr;  // [experts]; each multiplies its expert's weight, last of all
};

struct StoredExpert;

// What the experts of one layer share.
struct ExpertShape {
  int width;
  int hidden;
  DType gate, up, down;  // As they are stored.
};

// One expert's matrices, in the device's own layout. All null for an expert that the device lacks.
struct ExpertWeights {
  const std::byte* gate = nullptr;
  const std::byte* up = nullptr;
  const std::byte* down = nullptr;
  const StoredExpert* stored = nullptr;  // Only on the CPU, which finds the scales through it.
};

// Added to the results of each expert's three products. All or none are null.
struct ExpertBiases {
  const float* gate = nullptr;  // [expert_count, hidden]
  const float* up = nullptr;    // [expert_count, hidden]
  const float* down = nullptr;  // [expert_count, width]
};

// An MLP that every token passes through. It is part of the mixture so that a GPU can start it while the
// experts are still being chosen. So the input must not have changed since the router's product.
struct SharedExpert {
  const Matrix* gate_and_up;
  const Matrix* down;
  const float* scale;  // As in GateArgs.
  Activations hidden;  // Room for [tokens, inputs of `down`].
  Activation activation = Activation::kSilu;

  GateArgs gate_args(Activations input, PartialSums product) const {
    return {.gate_and_up = product, .out = hidden, .scale = scale, .input = input, .activation = activation};
  }
};

// For each token, the weighted sum of its chosen experts' outputs. Those that the device lacks add nothing.
struct MixExpertsArgs {
  Activations input;                 // [tokens, width]
  View<const ExpertChoice> choices;  // [tokens, used]
  ExpertShape shape;
  const ExpertWeights* experts;  // [expert_count]
  int expert_count;
  Activation activation = Activation::kSilu;
  ExpertBiases biases{};
  std::optional<SharedExpert> shared{};
};

struct HeadShape {
  int heads;
  int kv_heads;
  int head_dim;

  bool operator==(const HeadShape&) const = default;
};

// The indexer of sparse attention, which device/sparse_operations.h describes.
struct IndexShape {
  int heads;
  int head_dim;
  int group_tokens;  // Divides kPageTokens.
  int budget_groups;

  // Up to this length, a token attends to all before it.
  constexpr int dense_length() const { return (budget_groups + 1) * group_tokens - 1; }
  bool operator==(const IndexShape&) const = default;
};

// One layer's keys and values. The order within a page is the device's own. A page may hold any bytes, NaNs
// included, where no token has been stored.
struct KvPages {
  std::byte* data;     // Page 0.
  size_t page_stride;  // Bytes from one page to the next; at least kv_page_bytes().
  KvType type = KvType::kHalf;
};

constexpr size_t kv_page_bytes(int kv_heads, int head_dim, KvType type = KvType::kHalf) {
  const size_t numbers = size_t{2} * kPageTokens * kv_heads * head_dim;
  return numbers * kv_bits(type) / 8 + (type == KvType::kHalf ? 0 : numbers / kKvGroup * sizeof(uint16_t));
}

struct TokenPlace {
  int32_t position;
  PageId page;  // Negative to store nothing, as for padding.
  RopeOffsets rope_offsets = {};
};

// Copies rows of the residual stream to their tokens' places in pages, or back. Padding is skipped.
struct StashArgs {
  enum Direction { kSave, kRestore };

  Direction direction;
  View<float> residual;      // [tokens, width]
  const TokenPlace* places;  // [tokens]
  float* pages;              // [pages, kPageTokens, width]
};

// Adds the bias, normalises query and key heads, rotates them, and stores keys and values. A shape with no KV
// heads stands for queries alone.
struct RotateAndStoreArgs {
  PartialSums qkv;  // [tokens, (heads + 2 * kv_heads) * head_dim], and the gates if there are any
  HeadShape shape;
  const float* bias;        // One per column of qkv, or null.
  const float* query_norm;  // [head_dim], or null
  const float* key_norm;    // [head_dim], or null
  float epsilon;
  const float* frequencies;  // [rotated_pairs]; the angle is the float product with the position
  int rotated_pairs;
  float magnitude;
  RopePairing pairing;
  const TokenPlace* places;  // [tokens]
  KvPages pages;
  Activations query;  // [tokens, heads * head_dim], written in a form that only `attend` reads
  // If it has data, each query head in `qkv` is followed by its gate, whose sigmoid is written here.
  Activations gate;                // [tokens, heads * head_dim]
  bool gates_come_last = false;    // The gates follow the values instead.
  bool values_are_keys = false;    // `qkv` has no values: they are the keys before their norm and rotation.
  bool normalizes_values = false;  // With no weight. It needs the other two norms.
  RopeSections sections = {};

  // Where in a row of `qkv` a head starts. Heads are counted through queries, keys and values.
  constexpr int column_of(int head) const {
    if (values_are_keys && head >= shape.heads + shape.kv_heads) head -= shape.kv_heads;
    if (gate.data != nullptr && !gates_come_last) head += head < shape.heads ? head : shape.heads;
    return head * shape.head_dim;
  }

  constexpr int column_of_gate(int head) const {
    const int last = shape.heads + 2 * shape.kv_heads - 1;
    return gates_come_last ? column_of(last) + (1 + head) * shape.head_dim : column_of(head) + shape.head_dim;
  }
};

struct SequenceRows {
  int32_t first_row;
  int32_t rows;        // 0 for padding.
  int32_t length;      // Of the whole sequence, these rows included.
  int32_t first_page;  // Where its pages start in the page table.
};

// Causal attention, scaled by 1/sqrt(head_dim). Rows of padding may be left unwritten.
struct AttendArgs {
  Activations query;  // From rotate_and_store.
  HeadShape shape;
  int window;  // A token sees this many positions, its own included; 0 for all.
  KvPages pages;
  const PageId* page_table;
  const SequenceRows* sequences;  // [sequence_count], in the order of their rows
  int sequence_count;
  int decode_rows;   // This many sequences at the front have at most one row, sequence i at row i.
  int most_rows;     // Of any one sequence.
  Activations out;   // [tokens, heads * head_dim]
  Activations gate;  // Multiplies `out`, if it has data.
  // [heads], or null. Each is one more score in its head's softmax, which belongs to no value.
  const float* sinks = nullptr;
  // A hint: the sequences of one row are few, and have many thousands of tokens between them.
  bool decodes_long_contexts = false;
};

// An encoder's attention, scaled by 1/sqrt(head_dim). Each sequence lies whole in the rows, and all its rows
// see the first `length` of them, which is at least one.
struct AttendBidirectionalArgs {
  Activations qkv;  // [tokens, 3 * heads * head_dim]: all queries, then keys, then values
  int heads;
  int head_dim;
  const SequenceRows* sequences;  // [sequence_count]
  int sequence_count;
  int most_rows;    // Of any one sequence.
  Activations out;  // [tokens, heads * head_dim]
};

// One layer's recurrent states, as floats. Each value head has its matrix and then its own copy of the last
// inputs to the convolution, so heads never wait for each other. The order within these is the device's own.
struct RecurrentStates {
  std::byte* data;      // State 0.
  size_t state_stride;  // At least recurrent_state_bytes().
};

constexpr size_t head_state_numbers(const DeltaNetShape& shape) {
  const size_t history = size_t{kConvolutionTaps - 1} * (2 * shape.key_dim + shape.value_dim);
  return round_up<size_t>(size_t{1} * shape.key_dim * shape.value_dim + history, 4);
}

constexpr size_t recurrent_state_bytes(const DeltaNetShape& shape) {
  return shape.value_heads * head_state_numbers(shape) * sizeof(float);
}

// A GPU takes this many tokens of a prompt at once through the recurrence.
constexpr int kTileRows = 64;

// Consecutive rows of one sequence.
struct StateTile {
  int32_t sequence;
  int32_t first_row;
  int32_t rows;     // At most kTileRows; 0 for padding.
  StateId save_to;  // Receives the state after these rows, unless it is kNoState.
};

struct SequenceTiles {
  int32_t first_tile;
  int32_t tiles;  // They cover the sequence's rows in order. None only where `out` has no data.
  StateId from;   // kNoState for all zeros. Only the last tile may save to it.
};

// Gated DeltaNet. Queries, keys and values pass a causal convolution and silu. Then, in each value head,
//   q /= sqrt(key_dim * (q . q + 1e-6));  k /= sqrt(k . k + 1e-6)
//   S *= exp(decay_rate * softplus(dt + dt_bias))
//   S += k * sigmoid(beta) * (v - S' k)'
//   out = rms_norm(S' q) * norm * silu(gate), or sigmoid(gate)
// Rows of padding may be left unwritten.
struct GatedDeltaRuleArgs {
  PartialSums projected;  // [tokens, projected_width]: all queries, then keys, values, gates, betas and dts
  DeltaNetShape shape;
  const float* convolution;  // [convolved_width, kConvolutionTaps]; the last tap is for the token itself
  const float* dt_bias;      // [value_heads]
  const float* decay_rates;  // [value_heads], negative
  const float* norm;         // [value_dim]
  float epsilon;
  RecurrentStates states;
  const SequenceTiles* sequences;  // [sequence_count], in the order of their rows
  const StateTile* tiles;          // [tile_count], likewise
  int sequence_count;
  int tile_count;
  // This many sequences at the front have at most one row: sequence i has tile i and row i.
  int decode_rows;
  int most_rows;  // No sequence has more.
  Activations
      out;  // [tokens, value_width]. Up to kMostVerifiedRows, it may have no data: only states advance.
  bool has_sigmoid_gate = false;
};

// An entry of a sequence's token history: how often the token was generated, and whether the prompt has it.
using TokenUse = uint16_t;
constexpr TokenUse kUsedInPrompt = 0x8000;
constexpr TokenUse kGeneratedCountMask = 0x7fff;  // The count stops here.

constexpr TokenUse one_more_use(TokenUse use) {
  return (use & kGeneratedCountMask) == kGeneratedCountMask ? use : use + 1;
}

// A sequence whose guesses are verified has a row for its last token, followed by a row for each guess.
struct SampleRow {
  SamplingParams params;
  int32_t slot;          // Whose uses the penalties go by. Negative: none.
  int32_t position;      // Of the token to be chosen.
  TokenId forced;        // Not negative: choose this token, to score it.
  int32_t top_logprobs;  // Negative: no log-probabilities are needed, not even the chosen token's.
  int32_t first_bias;
  int32_t bias_count;   // A row names each token at most once.
  int32_t mask;         // A row of `masks`, or negative.
  int32_t guesses = 0;  // How many this row follows. Penalties count them as generated.
  TokenId guess = 0;    // The last of those, as an id or a reference.
  int32_t place = -1;   // Of the token table, to receive the sample. Negative: none.
};

struct SampledToken {
  TokenLogprob chosen;                // Always a valid id, even if all logits are NaN or masked.
  TokenLogprob top[kMaxTopLogprobs];  // Most likely first; ties by id.
  bool is_finite;                     // Whether all of the row's logits were, before biases and masks.
  TokenId guess;                      // The id of the row's guess, if it has one. `accept` writes it.
};

// `sample` chooses a token for each row, and changes no slot. `accept` then goes through each sequence's
// samples for as long as they equal its guesses. It counts their uses, and makes the last of them the slot's
// last token.
struct SampleArgs {
  PartialSums logits;     // [rows, vocab]
  const SampleRow* rows;  // [rows]
  const LogitBias* biases;
  View<const uint32_t> masks;  // [masks, ceil(vocab / 32)]; a set bit allows its token
  View<TokenUse> uses;         // [slots, vocab]
  TokenId* token_table;
  SampledToken* out;  // [rows]
  // [rows], or null. `accept` writes moves that take the row of each last token to its slot, and no other.
  RowMove* last_rows = nullptr;
};

}  // namespace stoker
