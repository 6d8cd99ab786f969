#include <cmath>

#include "base/arithmetic.h"
#include "device/cpu/kernels.h"
#include "device/cpu/kernels/page_layout.h"

// A position that a query cannot see gets the weight 0 exactly, and so changes no sum. That makes a query's
// result independent of the others in its group, although they decide which positions are visited.
namespace stoker::cpu::STOKER_ISA {
namespace {

// The sums of this many queries and vectors fill three quarters of the registers.
constexpr int kBatchQueries = 6;
constexpr int kBatchVectors = kRegisters / 8;
constexpr int kBatchTokens = kBatchVectors * kLanes;

int largest_score_index(int head_dim) { return partial_floats(head_dim) - kMostLanes; }
int weight_sum_index(int head_dim) { return largest_score_index(head_dim) + 1; }

// Attention of `Queries` queries over one segment. Positions count from the segment's start.
template <KvType Type, int Queries>
class SegmentBatch {
 public:
  SegmentBatch(const QueryGroup& group, const Query* queries, int segment)
      : group_(group),
        queries_(queries),
        origin_(segment * kSegmentTokens),
        begin_(std::max(queries[0].first_visible - origin_, 0)),
        end_(std::min(queries[Queries - 1].end_visible - origin_, kSegmentTokens)) {}

  void run(float* partials) {
    const int dim = group_.head_dim;
    for (int first = begin_ / kBatchTokens * kBatchTokens; first < end_; first += kBatchTokens) score(first);
    for (int query = 0; query < Queries; ++query) weigh(query, partials + query * partial_floats(dim));
    int first = 0;
    for (; first + kBatchTokens <= dim; first += kBatchTokens) add_values<kBatchVectors>(first, partials);
    for (; first < dim; first += kLanes) add_values<1>(first, partials);
  }

 private:
  using Page = HeadPage<Type>;

  Page page_at(int position) const {
    return {group_.pages, group_.page_table[(origin_ + position) / kPageTokens], group_.kv_head,
            group_.head_dim};
  }

  template <int Vectors, typename Body>
  STOKER_INLINE static void for_sums(const Body& body) {
    STOKER_UNROLL for (int query = 0; query < Queries; ++query) {
      STOKER_UNROLL for (int vector = 0; vector < Vectors; ++vector) body(query, vector);
    }
  }

  void score(int first) {
    if (begin_ >= end_) return;
    const int dim = group_.head_dim;
    Page pages[kBatchVectors];
    STOKER_UNROLL for (int vector = 0; vector < kBatchVectors; ++vector) {
      // Pages outside the visible range need not exist, so the nearest one stands in.
      pages[vector] = page_at(std::clamp(first + vector * kLanes, begin_, end_ - 1));
    }
    const auto token_in_page = [&](int vector) {
      return kLanes == kPageTokens ? 0 : (first + vector * kLanes) % kPageTokens;
    };
    Floats sums[Queries][kBatchVectors];
    for_sums<kBatchVectors>([&](int query, int vector) { sums[query][vector] = Floats{}; });
    const int group_length = Page::kScaled ? kKvGroup : dim;
    for (int group = 0; group * group_length < dim; ++group) {
      Floats scales[kBatchVectors];
      STOKER_UNROLL for (int vector = 0; vector < kBatchVectors; ++vector) {
        scales[vector] = pages[vector].key_scales(token_in_page(vector), group);
      }
      for (int i = group * group_length; i < (group + 1) * group_length; ++i) {
        Floats keys[kBatchVectors];
        STOKER_UNROLL for (int vector = 0; vector < kBatchVectors; ++vector) {
          if (vector * kLanes % kPageTokens == 0) pages[vector].prefetch_values(ptrdiff_t{i} * kPageTokens);
          keys[vector] = pages[vector].keys(token_in_page(vector), i, scales[vector]);
        }
        for_sums<kBatchVectors>([&](int query, int vector) {
          sums[query][vector] = fma(keys[vector], splat(queries_[query].numbers[i]), sums[query][vector]);
        });
      }
    }
    const float scale = 1 / std::sqrt(static_cast<float>(dim));
    for_sums<kBatchVectors>([&](int query, int vector) {
      store(&weights_[query][first + vector * kLanes], sums[query][vector] * scale);
    });
  }

  // Turns a query's scores into weights.
  void weigh(int query, float* partial) {
    float* weights = weights_[query];
    const int first = begin_ / kLanes * kLanes;
    const int first_visible = queries_[query].first_visible - origin_;
    const int end_visible = queries_[query].end_visible - origin_;
    Floats largest = splat(-kInfinity);
    for (int i = first; i < end_; i += kLanes) {
      Floats scores = load(weights + i);
      if (i < first_visible || i + kLanes > end_visible) {
        scores = lane_numbers() + i < first_visible ? -kInfinity : scores;
        scores = lane_numbers() + i >= end_visible ? -kInfinity : scores;
        store(weights + i, scores);
      }
      largest = max(scores, largest);
    }
    // Finite even if the query sees nothing here, which keeps NaN out of the differences.
    const float reference = std::max(largest_lane(largest), std::numeric_limits<float>::lowest());
    Floats total{};
    for (int i = first; i < end_; i += kLanes) {
      const Floats weight = exp(load(weights + i) - reference);
      store(weights + i, weight);
      total += weight;
    }
    partial[largest_score_index(group_.head_dim)] = reference;
    partial[weight_sum_index(group_.head_dim)] = sum_of_lanes(total);
  }

  template <int Vectors>
  void add_values(int first_dimension, float* partials) const {
    const int dim = group_.head_dim;
    Floats sums[Queries][Vectors];
    for_sums<Vectors>([&](int query, int vector) { sums[query][vector] = Floats{}; });
    for (int position = begin_; position < end_;) {
      const Page page = page_at(position);
      const Page later =
          page_at(std::min(position + kSegmentTokens, queries_[Queries - 1].end_visible - 1 - origin_));
      later.prefetch_scales();
      const int page_end = std::min(round_up(position + 1, kPageTokens), end_);
      for (int token = position % kPageTokens; position < page_end; ++position, ++token) {
        Floats row[Vectors];
        STOKER_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
          const ptrdiff_t dimension = ptrdiff_t{first_dimension} + vector * kLanes;
          if (vector * kLanes * sizeof(typename Page::Number) % kCacheLine == 0)
            later.prefetch_keys(ptrdiff_t{token} * dim + dimension);
          row[vector] = page.value(token, dimension, first_dimension / kKvGroup + vector * kLanes / kKvGroup);
        }
        for_sums<Vectors>([&](int query, int vector) {
          sums[query][vector] = fma(row[vector], splat(weights_[query][position]), sums[query][vector]);
        });
      }
    }
    for_sums<Vectors>([&](int query, int vector) {
      store(partials + query * partial_floats(dim) + first_dimension + vector * kLanes, sums[query][vector]);
    });
  }

  const QueryGroup& group_;
  const Query* queries_;
  int origin_;
  int begin_;
  int end_;
  alignas(kCacheLine) float weights_[Queries][kSegmentTokens];
};

template <KvType Type, int Queries = kBatchQueries>
[[gnu::flatten, gnu::noinline]] void attend_batch(const QueryGroup& group, int first, int count, int segment,
                                                  float* partials) {
  if constexpr (Queries > 1) {
    if (count < Queries) return attend_batch<Type, Queries - 1>(group, first, count, segment, partials);
  }
  SegmentBatch<Type, Queries>(group, group.queries + first, segment)
      .run(partials + first * partial_floats(group.head_dim));
}

void attend_segment(const QueryGroup& group, int segment, float* partials) {
  const auto attend = visit_kv_type(group.pages.type, [](auto type) { return &attend_batch<type()>; });
  const int batches = divide_up(group.count, kBatchQueries);
  for (int batch = 0; batch < batches; ++batch) {
    const int first = group.count * batch / batches;
    attend(group, first, group.count * (batch + 1) / batches - first, segment, partials);
  }
}

[[gnu::flatten]] void merge_partials(const QueryGroup& group, const float* later_partials, float* partials) {
  const int dim = group.head_dim;
  const int largest = largest_score_index(dim);
  const int sum = weight_sum_index(dim);
  for (int query = 0; query < group.count; ++query) {
    float* total = partials + query * partial_floats(dim);
    const float* later = later_partials + query * partial_floats(dim);
    const float reference = std::max(total[largest], later[largest]);
    const Floats old_share = exp(splat(total[largest] - reference));
    const Floats new_share = exp(splat(later[largest] - reference));
    for (int i = 0; i < dim; i += kLanes)
      store(total + i, fma(load(later + i), new_share, load(total + i) * old_share));
    total[sum] = later[sum] * new_share[0] + total[sum] * old_share[0];
    total[largest] = reference;
  }
}

[[gnu::flatten]] void finish_partials(const QueryGroup& group, const float* partials) {
  for (int query = 0; query < group.count; ++query) {
    const float* total = partials + query * partial_floats(group.head_dim);
    float sum = total[weight_sum_index(group.head_dim)];
    if (const float* sink = group.queries[query].sink)
      sum += std::exp(*sink - total[largest_score_index(group.head_dim)]);
    const float scale = 1 / sum;
    for_vectors(group.head_dim, [&](int i, int lanes) {
      store(group.queries[query].out + i, load(total + i) * scale, lanes);
    });
  }
}

}  // namespace

AttentionKernels attention_kernels() { return {attend_segment, merge_partials, finish_partials}; }

}  // namespace stoker::cpu::STOKER_ISA
