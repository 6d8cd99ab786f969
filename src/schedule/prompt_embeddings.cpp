#include "schedule/prompt_embeddings.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"

namespace stoker {

PromptEmbeddings::PromptEmbeddings(std::vector<InputEmbeddings> inputs, int prompt_length, int width)
    : inputs_(std::move(inputs)), width_(width) {
  int end = 0;
  for (const InputEmbeddings& input : inputs_) {
    if (input.position < end || input.count <= 0 || input.count > prompt_length - input.position)
      fail("The embeddings at token {} overlap others, or lie outside the prompt.", input.position);
    end = input.end();
    if (input.grid_columns == 0) continue;
    grids_.push_back({input.position, input.count / input.grid_columns, input.grid_columns,
                      grids_.empty() ? 0 : grids_.back().offset_after()});
  }
}

void PromptEmbeddings::add_to(PrefixKeys& keys) const {
  Sha256 hash;
  for (const InputEmbeddings& input : inputs_) {
    const std::array layout{input.first_row, input.grid_columns};
    const Digest content = hash.add(std::as_bytes(std::span(input.source->digest())))
                               .add(std::as_bytes(std::span(layout)))
                               .finish();
    keys.cover(input.position, input.count, std::as_bytes(std::span(content)));
  }
}

// An input is claimed only once those before it are there. So whoever holds rows can use them up, and a
// source may wait for that before it makes more.
int PromptEmbeddings::claim(int start, int stop) {
  const size_t first = std::ranges::upper_bound(inputs_, start, {}, &InputEmbeddings::end) - inputs_.begin();
  // The old claims last until the new ones are made, since several inputs may have one source.
  const auto held = std::exchange(claims_, {});
  const size_t first_held = std::exchange(first_claimed_, first);
  for (size_t index = first; index < inputs_.size(); ++index) {
    const InputEmbeddings& input = inputs_[index];
    const bool is_held = index >= first_held && index - first_held < held.size();
    claims_.push_back(is_held ? held[index - first_held] : input.source->claim());
    if (input.position >= stop) break;
    if (claims_.back()->rows().empty()) return std::max(start, input.position);
  }
  return stop;
}

std::vector<EmbeddedRows> PromptEmbeddings::rows_between(int start, int stop) const {
  std::vector<EmbeddedRows> embedded;
  for (size_t i = 0; i < claims_.size() && inputs_[first_claimed_ + i].position < stop; ++i) {
    const InputEmbeddings& input = inputs_[first_claimed_ + i];
    const int first = std::max(start, input.position);
    const size_t offset = (input.first_row + first - input.position) * width_;
    const size_t numbers = (std::min(stop, input.end()) - first) * width_;
    const std::span<const float> rows = claims_[i]->rows();
    STOKER_CHECK(offset + numbers <= rows.size());
    embedded.push_back({first - start, rows.subspan(offset, numbers)});
  }
  return embedded;
}

}  // namespace stoker
