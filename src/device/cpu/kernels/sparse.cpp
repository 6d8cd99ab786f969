#include <cmath>

#include "device/cpu/kernels/activations.h"
#include "device/cpu/kernels/page_layout.h"
#include "device/cpu/kernels/sums.h"
#include "device/cpu/sparse_attention.h"

// The indexer, and the gathering of the tokens that it selects.
namespace stoker::cpu::STOKER_ISA {
namespace {

STOKER_INLINE Halves to_finite_halves(Floats x) {
  constexpr float kLargestHalf = 65504;
  return to_halves(min(splat(kLargestHalf), max(splat(-kLargestHalf), x)));
}

void normalize_and_rotate(const IndexTokensArgs& args, const float* norm, const TokenPlace& place,
                          float* head) {
  rms_normalize(head, args.shape.head_dim, norm, args.epsilon, head);
  for (int pair = 0; pair < args.rotated_pairs; ++pair) {
    const float angle = args.angle(place, pair);
    const float cosine = std::cos(angle) * args.magnitude;
    const float sine = std::sin(angle) * args.magnitude;
    const float x = head[pair];
    const float y = head[pair + args.rotated_pairs];
    head[pair] = x * cosine - y * sine;
    head[pair + args.rotated_pairs] = x * sine + y * cosine;
  }
}

// Raw keys of this step are rounded like those in the page, so that it does not matter where steps end.
void store_index_key(const IndexTokensArgs& args, int row, float* mean) {
  const IndexShape& shape = args.shape;
  const TokenPlace place = args.places[row];
  const int first_row = args.sequences.of_row(row).first_row;
  const auto raw_key = [&](int age, int i, int lanes) {
    if (row - age < first_row)
      return load<Halves>(args.pages.raw_key(shape, place.page, place.position - age) + i, lanes);
    const int column = args.first_column + shape.heads * shape.head_dim + i;
    return to_finite_halves(SumsRow(args.projected, row - age).at(column, lanes));
  };
  if ((place.position + 1) % shape.group_tokens != 0) {
    args.keep_offsets(place);
    uint16_t* kept = args.pages.raw_key(shape, place.page, place.position);
    return for_vectors(shape.head_dim,
                       [&](int i, int lanes) { store(kept + i, raw_key(0, i, lanes), lanes); });
  }
  for_vectors(shape.head_dim, [&](int i, int lanes) {
    Floats sum{};
    for (int age = 0; age < shape.group_tokens; ++age) sum += from_halves(raw_key(age, i, lanes));
    store(mean + i, sum / static_cast<float>(shape.group_tokens), lanes);
  });
  normalize_and_rotate(args, args.key_norm, args.start_of_group(row, first_row), mean);
  uint16_t* key = args.pages.group_key(shape, place.page, place.position);
  for_vectors(shape.head_dim,
              [&](int i, int lanes) { store(key + i, to_finite_halves(load(mean + i, lanes)), lanes); });
}

[[gnu::flatten]] void index_token(const IndexTokensArgs& args, int row, float* scratch) {
  const SumsRow projected(args.projected, row);
  float* queries = row_of(args.query, row);
  for_vectors(args.query.columns, [&](int i, int lanes) {
    store(queries + i, projected.at(args.first_column + i, lanes), lanes);
  });
  for (int first = 0; first < args.query.columns; first += args.shape.head_dim)
    normalize_and_rotate(args, args.query_norm, args.places[row], queries + first);
  if (args.places[row].page >= 0) store_index_key(args, row, scratch);
}

[[gnu::flatten]] void score_groups(const SelectGroupsArgs& args, int row, const PageId* pages, int groups,
                                   float* scores) {
  const IndexShape& shape = args.shape;
  for (int group = 0; group < groups; ++group) {
    const int position = group * shape.group_tokens;
    const uint16_t* key = args.pages.group_key(shape, pages[position / kPageTokens], position);
    float score = 0;
    for (int head = 0; head < shape.heads; ++head) {
      const float* query = row_of(args.query, row) + head * shape.head_dim;
      Floats sums{};
      for_vectors(shape.head_dim, [&](int i, int lanes) {
        sums = fma(from_halves(load<Halves>(key + i, lanes)), load(query + i, lanes), sums);
      });
      const float product = sum_of_lanes(sums);
      if (product > 0) score += product;  // So no score is NaN.
    }
    scores[group] = score;
  }
}

template <KvType Type>
[[gnu::flatten]] void gather_as(const QueryGroup& from, const SelectedTokens& tokens, int segment,
                                const KvPages& to) {
  constexpr int kUsualGroup = 4;  // With a constant count, each row of keys is a single move.
  const int first = segment * kSegmentTokens;
  const int count = std::min(tokens.count - first, kSegmentTokens);
  for (int index = 0; index < count;) {
    const int position = tokens.position(first + index);
    const HeadPage<Type> source(from.pages, from.page_table[position / kPageTokens], from.kv_head,
                                from.head_dim);
    const HeadPage<Type> target(to, index / kPageTokens, 0, from.head_dim);
    if (tokens.group_tokens % kUsualGroup == 0 && index + kUsualGroup <= count) {
      target.copy_tokens(index % kPageTokens, source, position % kPageTokens, kUsualGroup);
      index += kUsualGroup;
    } else {
      target.copy_tokens(index++ % kPageTokens, source, position % kPageTokens, 1);
    }
  }
}

void gather_segment(const QueryGroup& from, const SelectedTokens& tokens, int segment, const KvPages& to) {
  visit_kv_type(to.type, [&](auto type) { gather_as<type()>(from, tokens, segment, to); });
}

}  // namespace

SparseKernels sparse_kernels() { return {index_token, score_groups, gather_segment}; }

}  // namespace stoker::cpu::STOKER_ISA
