#include <cmath>

#include "device/cpu/kernels.h"
#include "device/cpu/kernels/activations.h"
#include "device/cpu/kernels/page_layout.h"
#include "device/cpu/kernels/sums.h"

// The operations that treat each token alone.
namespace stoker::cpu::STOKER_ISA {
namespace {

void add_with_epilogue(const NormalizeArgs& args, int row, float* total) {
  const int width = args.out.columns;
  const Epilogue& epilogue = args.epilogue;
  const SumsRow addend(args.addend, row);
  const auto biased = [&](int i, int lanes) {
    return epilogue.bias ? addend.at(i, lanes) + load(epilogue.bias + i, lanes) : addend.at(i, lanes);
  };
  Floats squares{};
  for_vectors(width, [&](int i, int lanes) { squares = fma(biased(i, lanes), biased(i, lanes), squares); });
  const float inverse_rms = 1 / std::sqrt(sum_of_lanes(squares) / width + epilogue.epsilon);
  const float scale = epilogue.scale ? *epilogue.scale : 1;
  for_vectors(width, [&](int i, int lanes) {
    Floats x = biased(i, lanes);
    if (epilogue.norm) x = x * inverse_rms * load(epilogue.norm + i, lanes);
    store(total + i, (load(args.residual.row(row) + i, lanes) + x) * scale, lanes);
  });
}

[[gnu::flatten]] void normalize_row(const NormalizeArgs& args, int out_row) {
  const int width = args.out.columns;
  const int row = args.picked_rows ? args.picked_rows[out_row] : out_row;
  if (!args.out.data) return add_with_epilogue(args, row, args.residual.row(row));
  float* out = row_of(args.out, out_row);
  float* total = args.residual.data ? args.residual.row(row) : out;
  if (!args.residual.data) {
    const SumsRow addend(args.addend, row);
    for_vectors(width, [&](int i, int lanes) { store(total + i, addend.at(i, lanes), lanes); });
  } else if (!args.epilogue.is_empty()) {
    if (args.picked_rows) total = out;
    add_with_epilogue(args, row, total);
  } else if (args.addend.data) {
    const SumsRow addend(args.addend, row);
    const float* residual = total;
    if (args.picked_rows) total = out;
    for_vectors(width, [&](int i, int lanes) {
      store(total + i, load(residual + i, lanes) + addend.at(i, lanes), lanes);
    });
  }
  rms_normalize(total, width, args.weight, args.epsilon, out);
}

[[gnu::flatten]] void copy_row(const CopyRowsArgs& args, int index) {
  const RowMove move = args.move(index);
  if (move.to < 0) return;
  const SumsRow from(args.from, move.from);
  float* to = args.to.row(move.to);
  for_vectors(args.to.columns, [&](int i, int lanes) {
    store(to + i, args.adds ? load(to + i, lanes) + from.at(i, lanes) : from.at(i, lanes), lanes);
  });
}

[[gnu::flatten]] void gate_slice(const GateArgs& args, int row, int slice) {
  const int hidden = args.out.columns;
  const int first = slice * kSliceLength;
  const SumsRow sums(args.gate_and_up, row);
  float* out = row_of(args.out, row) + first;
  const Floats scale =
      args.scale ? sigmoid(splat(dot(args.scale, row_of(args.input, row), args.input.columns))) : splat(1.0F);
  for_vectors(std::min(kSliceLength, hidden - first), [&](int i, int lanes) {
    const Floats up =
        args.up.data ? load(args.up.row(row) + first + i, lanes) : sums.at(hidden + first + i, lanes);
    store(out + i, gated(args.activation, sums.at(first + i, lanes), up) * scale, lanes);
  });
}

// tanh(x) = 2 * sigmoid(2 * x) - 1
[[gnu::flatten]] void cap_logits_slice(const CapLogitsArgs& args, int row, int slice) {
  const int vocab = args.logits.columns;
  const int first = slice * kSliceLength;
  const SumsRow logits(args.logits, row);
  float* out = static_cast<float*>(const_cast<void*>(args.logits.data)) + ptrdiff_t{row} * vocab + first;
  const float slope = 2 * args.scale / args.cap;
  for_vectors(std::min(kSliceLength, vocab - first), [&](int i, int lanes) {
    store(out + i, args.cap * (2 * sigmoid(slope * logits.at(first + i, lanes)) - 1), lanes);
  });
}

// The rotation of one position.
class Rotation {
 public:
  Rotation(const RotateAndStoreArgs& args, const TokenPlace& place, float* scratch)
      : pairs_(args.rotated_pairs),
        adjacent_(args.pairing == RopePairing::kAdjacent),
        cosines_(scratch),
        sines_(scratch + pairs_) {
    for (int pair = 0; pair < pairs_; ++pair) {
      const int position = place.position + place.rope_offsets.of_pair(pair, args.sections);
      const float angle = static_cast<float>(position) * args.frequencies[pair];
      cosines_[pair] = std::cos(angle) * args.magnitude;
      sines_[pair] = std::sin(angle) * args.magnitude;
    }
  }

  void apply(float* head) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      float& first = head[adjacent_ ? 2 * pair : pair];
      float& second = head[adjacent_ ? 2 * pair + 1 : pair + pairs_];
      const float x = first;
      const float y = second;
      first = x * cosines_[pair] - y * sines_[pair];
      second = x * sines_[pair] + y * cosines_[pair];
    }
  }

 private:
  int pairs_;
  bool adjacent_;
  float* cosines_;
  float* sines_;
};

void apply_hadamard(float* head, int dim) {
  const int length = hadamard_length(dim);
  for (int distance = 1; distance < length; distance *= 2) {
    for (int first = 0; first < dim; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float difference = head[i] - head[i + distance];
        head[i] += head[i + distance];
        head[i + distance] = difference;
      }
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(length));
  for (int i = 0; i < dim; i += kLanes) store(head + i, load(head + i) * scale);
}

template <KvType Type>
[[gnu::flatten]] void rotate_and_store_as(const RotateAndStoreArgs& args, int row, float* scratch) {
  const int dim = args.shape.head_dim;
  const TokenPlace place = args.places[row];
  const SumsRow sums(args.qkv, row);
  const Rotation rotation(args, place, scratch + dim);
  const auto read_head = [&](int column, const float* norm, float* out) {
    for_vectors(dim, [&](int i, int lanes) {
      const Floats x = sums.at(column + i, lanes);
      store(out + i, args.bias ? x + load(args.bias + column + i, lanes) : x, lanes);
    });
    if (norm) rms_normalize(out, dim, norm, args.epsilon, out);
  };

  for (int head = 0; head < args.shape.heads; ++head) {
    float* query = row_of(args.query, row) + head * dim;
    read_head(args.column_of(head), args.query_norm, query);
    rotation.apply(query);
    if (Type == KvType::kQ4) apply_hadamard(query, dim);
    if (!args.gate.data) continue;
    float* gate = row_of(args.gate, row) + head * dim;
    read_head(args.column_of_gate(head), nullptr, gate);
    for_vectors(dim, [&](int i, int lanes) { store(gate + i, sigmoid(load(gate + i, lanes)), lanes); });
  }

  if (place.page < 0) return;
  const int first_key = args.shape.heads;
  const int slot = place.position % kPageTokens;
  for (int head = 0; head < args.shape.kv_heads; ++head) {
    const HeadPage<Type> page(args.pages, place.page, head, dim);
    read_head(args.column_of(first_key + head), args.key_norm, scratch);
    rotation.apply(scratch);
    if (Type == KvType::kQ4) apply_hadamard(scratch, dim);
    page.store_key(slot, scratch);
    read_head(args.column_of(first_key + args.shape.kv_heads + head), nullptr, scratch);
    if (args.normalizes_values) rms_normalize(scratch, dim, nullptr, args.epsilon, scratch);
    page.store_value(slot, scratch);
  }
}

void rotate_and_store_row(const RotateAndStoreArgs& args, int row, float* scratch) {
  visit_kv_type(args.pages.type, [&](auto type) { rotate_and_store_as<type()>(args, row, scratch); });
}

}  // namespace

RowKernels row_kernels() {
  return {normalize_row, copy_row, gate_slice, cap_logits_slice, rotate_and_store_row};
}

}  // namespace stoker::cpu::STOKER_ISA
