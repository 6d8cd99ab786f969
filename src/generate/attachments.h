#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/input_image.h"
#include "generate/client.h"
#include "generate/conversation.h"
#include "generate/served_model.h"
#include "image/decode.h"

namespace stoker {

constexpr int64_t kMostRequestPixels = 1'000'000'000;

// What becomes of a conversation's attachments. An image that the model can read becomes tokens. Anything
// else becomes a placeholder that says why, or is refused if the user has just sent it. All methods throw
// RequestError.
class Attachments {
 public:
  // Reads the images' headers and checks all limits, but decodes nothing. Both must outlive this.
  Attachments(const Conversation& conversation, const ServedModel& model);

  // Finds the images that are damaged, by decoding those that the encoder does not know yet. It comes before
  // rendering, and does nothing if the images alone overflow the context.
  void decode(std::string_view cache_salt, const Client& client);

  bool has_images() const { return !images_.empty(); }

  // With a kImageMark for each image that the model gets, and placeholders for the rest.
  std::string content_of(const Message& message) const;

  // Puts each image's tokens in the place of the one that the chat template has written for it.
  void expand(std::vector<TokenId>& prompt);

  uint64_t held_bytes() const;                     // What the next method's result keeps alive.
  std::vector<InputEmbeddings> take_embeddings();  // After `decode` and `expand`.

 private:
  struct Image {
    const Attachment* attachment;
    ImageHeader header;
    InputImage input;
    std::vector<int> view_positions;  // In the prompt.
  };

  bool is_refusable(const Attachment& attachment) const;
  void read(const Attachment& attachment);
  void leave_out(const Attachment& attachment, const std::string& fault);
  void decode_one(Image& image, Quota::Lease& memory);
  void append_tokens(Image& image, TokenId placeholder, std::vector<TokenId>& prompt) const;

  const ServedModel& model_;
  ImageEncoder* encoder_;  // Null if the model reads only text.
  const std::string& field_;
  std::span<const Attachment> newest_;  // Those that the user has just sent.
  std::vector<Image> images_;
  std::map<const Attachment*, std::string> placeholders_;
  int64_t pixels_ = 0;
  int64_t kept_view_bytes_ = 0;
};

}  // namespace stoker
