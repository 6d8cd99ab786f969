#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/index_range.h"
#include "device/device.h"
#include "formats/rope_pairing.h"
#include "formats/weight_view.h"

// The members through which a block gets memory. Each first says what is wanted. The fields after that are
// filled in by the runner, on its own copy of the block, and point to device memory.
namespace stoker {

struct Batch;
class NgramTable;
class Streams;

// How a matrix has been cut, where each of several devices holds a part of it.
struct MatrixSplit {
  enum class Kind {
    kNone,        // Its product needs no other device.
    kInputs,      // The devices' products are added up.
    kVocabulary,  // Each has some of the rows, and their products are put side by side.
  };

  Kind kind = Kind::kNone;
  // If not empty, the matrix's only part gives just its shape. Its columns are these of the tensor, joined.
  std::vector<IndexRange> column_runs;
  std::vector<IndexRange> rows_of_ranks;  // With kVocabulary.

  Collective* collective = nullptr;
};

// One matrix whose rows are those of all parts, such as queries, keys and values.
struct MatrixWeight {
  std::vector<WeightView> parts;

  const Matrix* loaded = nullptr;
  MatrixSplit split;

  int outputs() const { return total_rows(parts); }
  int inputs() const { return parts.front().columns.count; }

  // The matrix to multiply by, which must not be one whose product needs other devices.
  const Matrix& operator*() const;

  // The whole product, for a matrix that may have been split between devices.
  PartialSums multiply(Device& device, Activations input) const;
};

// The numbers of all parts, one after the other, as floats. With none, `loaded` stays null.
struct VectorWeight {
  std::vector<WeightView> parts;
  std::function<float(float)> convert;  // If set, turns each stored number into the one to compute with.
  // Where the parts interleave several vectors, this one has every `step`th number from `first` on.
  int first = 0;
  int step = 1;
  std::vector<float> given;  // Numbers that no file has. They come first, and stay as they are.

  const float* loaded = nullptr;

  size_t size() const;
  std::vector<float> read() const;
};

struct RopeSpec {
  std::vector<float> frequencies;  // Radians per position for each rotated pair, scaling included.
  float magnitude = 1;             // Multiplies cosine and sine (YaRN).
  RopePairing pairing = RopePairing::kHalves;
  RopeSections sections = {};  // They matter only after an image.

  bool operator==(const RopeSpec&) const = default;
};

struct Rope {
  RopeSpec spec;

  const float* frequencies = nullptr;
};

// A layer's experts wherever the plan has put them: on the device, in RAM, or some in each.
class LoadedExperts {
 public:
  virtual ~LoadedExperts() = default;

  // Applies the experts to `streams.input` and leaves their weighted sum in `streams.output`.
  virtual void mix(View<const ExpertChoice> choices, const std::optional<SharedExpert>& shared,
                   const Batch& batch, Streams& streams) = 0;
};

struct RoutedExperts {
  std::shared_ptr<const std::vector<StoredExpert>> stored;  // Alike in shapes and types.
  int used = 0;                                             // By one token.
  Activation activation = Activation::kSilu;
  VectorWeight gate_bias, up_bias, down_bias;  // Optional, as in ExpertBiases.

  LoadedExperts* loaded = nullptr;
  std::optional<IndexRange> own;  // Set if several devices share the experts out. `mix` still sums over all.
  Collective* collective = nullptr;

  int count() const { return static_cast<int>(stored->size()); }
  IndexRange held() const { return own.value_or(IndexRange{0, count()}); }
};

// A row for each token of a batch. All blocks share this memory, so it keeps its contents only until the next
// block that has scratch runs, unless it is lasting.
struct Scratch {
  int columns = 0;
  std::optional<size_t>
      bytes_each;           // Of a column. By default it is a number of the device's activation type.
  bool is_lasting = false;  // It has memory of its own, for later blocks of the same layer to read.

  std::byte* data = nullptr;
  size_t row_bytes = 0;

  Activations rows(IndexRange range) const { return {data + range.first * row_bytes, range.count, columns}; }

  template <typename T>
  View<T> view(int row_count) const {
    return {reinterpret_cast<T*>(data), row_count, columns};
  }
};

// Keys and values, in pages.
struct KvState {
  HeadShape shape{};
  int window = 0;                   // A token sees this many positions, its own included; 0 for all.
  std::optional<IndexShape> index;  // If attention is sparse. The indexer's keys then end each page.

  KvPages pages{};
};

struct RecurrentState {
  DeltaNetShape shape;

  RecurrentStates states{};
  // The projected rows that have not entered a state because they may be rolled back. No rows unless steps
  // may be tentative.
  View<float> log;
};

// The last inputs of a convolution. They lie in the pool of recurrent states, and have a log likewise.
struct ConvolutionState {
  int channels = 0;
  int history = 0;  // Tokens.

  RecurrentStates states{};
  View<float> log;

  size_t bytes() const { return round_up<size_t>(sizeof(float) * channels * history, 16); }
};

// Rows of an n-gram table, which stays in its file. The host looks them up for each step.
struct NgramRows {
  std::shared_ptr<const NgramTable> table;

  // Queues the copy of all rows of the batch to the device.
  std::function<void(const Batch& batch, Activations to)> fetch;
};

// All that one block has declared.
struct Declarations {
  enum class MatrixUse {
    kProduct,    // It multiplies every row of a batch.
    kStreamed,   // The same, but the plan has left it in RAM.
    kEmbedding,  // A token reads one row of it.
    kLookup,     // Likewise, of a table other than the embedding.
    kLogits,     // It multiplies the rows that are sampled. If it equals the embedding, it is loaded once.
  };

  struct UsedMatrix {
    MatrixWeight* weight;
    MatrixUse use;
  };

  void add(MatrixWeight& weight, MatrixUse use = MatrixUse::kProduct) { matrices.push_back({&weight, use}); }
  void add(VectorWeight& weight) { vectors.push_back(&weight); }
  void add(Rope& table) { rope = &table; }
  void add(KvState& state) { kv = &state; }
  void add(RecurrentState& state) { recurrent = &state; }
  void add(ConvolutionState& state) { convolution = &state; }
  void add(NgramRows& rows) { ngrams = &rows; }

  void add(RoutedExperts& experts) {
    routed = &experts;
    add_all(experts.gate_bias, experts.up_bias, experts.down_bias);
  }

  void add(Scratch& rows, int columns, std::optional<size_t> bytes_each = std::nullopt) {
    rows = {columns, bytes_each};
    scratch.push_back(&rows);
  }

  template <typename... Members>
  void add_all(Members&... members) {
    (add(members), ...);
  }

  bool has_state() const { return kv || recurrent || convolution; }

  std::vector<UsedMatrix> matrices;
  std::vector<VectorWeight*> vectors;
  std::vector<Scratch*> scratch;
  Rope* rope = nullptr;
  RoutedExperts* routed = nullptr;
  KvState* kv = nullptr;
  RecurrentState* recurrent = nullptr;
  ConvolutionState* convolution = nullptr;
  NgramRows* ngrams = nullptr;
  std::optional<HeadShape> bidirectional_heads;  // Attention without state still needs workspace.
};

}  // namespace stoker
