#pragma once

#include <memory>
#include <span>
#include <vector>

#include "schedule/request.h"
#include "state/prefix_keys.h"

namespace stoker {

// The embeddings of one prompt, of which it claims those that the next chunk needs and one more.
class PromptEmbeddings {
 public:
  PromptEmbeddings() = default;

  // Throws Error unless the inputs lie within the prompt, in order.
  PromptEmbeddings(std::vector<InputEmbeddings> inputs, int prompt_length, int width);

  void add_to(PrefixKeys& keys) const;
  std::span<const ImageGrid> grids() const { return grids_; }

  // How far a chunk from `start` can go now, up to `stop`. It gives up the claims that end before `start`.
  int claim(int start, int stop);

  // For a chunk that `claim` has allowed. The rows last until the next call of `claim` or `release`.
  std::vector<EmbeddedRows> rows_between(int start, int stop) const;

  void release() { claims_.clear(); }

 private:
  std::vector<InputEmbeddings> inputs_;
  std::vector<ImageGrid> grids_;
  size_t width_ = 0;
  size_t first_claimed_ = 0;
  std::vector<std::shared_ptr<const EmbeddingSource::Claim>> claims_;  // For the inputs from that one on.
};

}  // namespace stoker
