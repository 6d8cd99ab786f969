#include "generate/attachments.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/units.h"
#include "generate/request_error.h"
#include "image/data_url.h"

namespace stoker {
namespace {

// New images keep their resized pixels for the encoder up to this much. It decodes the others a second time.
constexpr int64_t kMostKeptViewBytes = 64 * kMiB;

// Only the user's newest message is refused for an attachment: that user can take it back, whereas a history
// is sent again in every turn. Right after a tool's result it is the tool's, as OpenAI's format has no other
// place for it.
std::span<const Attachment> newest_attachments(const Conversation& conversation) {
  const std::vector<Message>& messages = conversation.messages;
  const auto is_spoken = [](const Message& message) { return message.role != Role::kSystem; };
  const int begun_replies = conversation.continue_final_message && !messages.empty() ? 1 : 0;
  const auto newest = std::find_if(messages.rbegin() + begun_replies, messages.rend(), is_spoken);
  if (newest == messages.rend() || newest->role != Role::kUser) return {};
  const auto before = std::find_if(newest + 1, messages.rend(), is_spoken);
  if (before != messages.rend() && before->role == Role::kTool) return {};
  return newest->attachments;
}

// Claude Code adds the user's next words to the message that was refused, and would be refused again for
// good. It drops the attachment only if the error has Anthropic's own phrase for an image or a PDF.
[[noreturn]] void refuse_attachment(const Attachment& attachment, std::string_view complaint) {
  const char* other_kind = attachment.type == "document" ? "PDF" : "attachment";
  const char* kind = attachment.type.find("image") != std::string::npos ? "image" : other_kind;
  throw RequestError(RequestError::Cause::kInvalid,
                     fmt::format("Could not process {}: '{}' {}.", kind, attachment.field, complaint),
                     attachment.field);
}

// As for a prompt that is too long, a client can recover by dropping old turns.
[[noreturn]] void refuse_excess(const std::string& field, std::string_view complaint) {
  throw RequestError(RequestError::Cause::kPromptTooLong, fmt::format("'{}' {}.", field, complaint), field);
}

std::string_view way_to_images(const ModelSpec& spec) {
  return spec.vision || !spec.vision_fault.empty()
             ? ", since its vision encoder is not loaded. The server's log says why"
             : "";
}

// What Idefics3's processor writes for an image, with one placeholder for each view.
std::string tiled_image_text(ImageSize tiles, std::string_view placeholder) {
  constexpr std::string_view kFence = "<fake_token_around_image>";
  std::string text;
  for (int row = 1; row <= tiles.height; ++row) {
    for (int column = 1; column <= tiles.width; ++column)
      text += fmt::format("{}<row_{}_col_{}>{}", kFence, row, column, placeholder);
    text += row == tiles.height ? "\n\n" : "\n";
  }
  return fmt::format("{0}{1}<global-img>{2}{1}", text, kFence, placeholder);
}

void lease_for_decoding(Quota::Lease& lease, int64_t bytes, const Attachment& image) {
  if (lease.resize(bytes)) return;
  if (bytes > lease.quota().largest_lease() / 4 * 3) {
    refuse_attachment(
        image, fmt::format(
                   "takes {} to decode, too much of the {} that --max-request-memory allows. Make it smaller",
                   format_size(bytes), format_size(lease.quota().total())));
  }
  throw RequestError(RequestError::Cause::kUnavailable,
                     "Other requests hold the memory that this one's images need. Try again soon.");
}

}  // namespace

Attachments::Attachments(const Conversation& conversation, const ServedModel& model)
    : model_(model),
      encoder_(model.engine->image_encoder()),
      field_(conversation.fields.messages),
      newest_(newest_attachments(conversation)) {
  int64_t count = 0;
  for (const Message& message : conversation.messages)
    count += std::ranges::count_if(message.attachments,
                                   [](const Attachment& each) { return each.image != nullptr; });
  if (const std::optional<VisionOptions>& vision = model.engine->plan().vision;
      vision && count > vision->most_images)
    refuse_excess(field_, fmt::format("has {} images, and --limit-mm-per-prompt allows {}", count,
                                      vision->most_images));
  for (const Message& message : conversation.messages) {
    for (const Attachment& attachment : message.attachments) read(attachment);
  }
  if (pixels_ > kMostRequestPixels) {
    refuse_excess(field_, fmt::format("has images of {} pixels in all, and at most {} are allowed",
                                      format_count(pixels_), format_count(kMostRequestPixels)));
  }
}

bool Attachments::is_refusable(const Attachment& attachment) const {
  const std::less<> precedes;
  return attachment.may_be_refused && !precedes(&attachment, newest_.data()) &&
         precedes(&attachment, newest_.data() + newest_.size());
}

void Attachments::read(const Attachment& attachment) {
  if (!encoder_ || !attachment.image) {
    const std::string_view reason =
        encoder_ ? "this model reads only text and images" : "this model reads only text";
    if (is_refusable(attachment)) {
      refuse_attachment(attachment, fmt::format("is of type '{:.40}', but {}{}", attachment.type, reason,
                                                encoder_ ? "" : way_to_images(model_.spec)));
    }
    placeholders_[&attachment] = placeholder_for_attachment(reason);
    return;
  }
  try {
    std::string file = read_inline_data(*attachment.image);
    const ImageHeader header = read_image_header(file);
    ImageLayout layout = encoder_->processor().layout_of(header.size);
    images_.push_back({&attachment, header, {.file = std::move(file), .layout = std::move(layout)}});
    pixels_ += header.size.pixels();
  } catch (const Error& error) {
    leave_out(attachment, error.what());
  }
}

void Attachments::leave_out(const Attachment& attachment, const std::string& fault) {
  if (is_refusable(attachment)) refuse_attachment(attachment, fault);
  placeholders_[&attachment] = placeholder_for_attachment("it " + fault);
}

void Attachments::decode(std::string_view cache_salt, const Client& client) {
  int64_t tokens = 0;
  for (const Image& image : images_) tokens += image.input.layout.all_tokens();
  if (tokens >= model_.context_length()) return;
  Quota::Lease memory(client.memory);
  for (Image& image : images_) {
    image.input.digest = encoder_->digest_of(image.input.file, image.input.layout, cache_salt, client.tenant);
    if (!encoder_->is_known_to_decode(image.input.digest)) decode_one(image, memory);
  }
  std::erase_if(images_, [&](const Image& image) { return placeholders_.contains(image.attachment); });
}

void Attachments::decode_one(Image& image, Quota::Lease& memory) {
  InputImage& input = image.input;
  const int64_t view_bytes = input.layout.view_bytes();
  const bool keeps_views = kept_view_bytes_ + view_bytes <= kMostKeptViewBytes;
  // Resizing holds an image before and after each pass.
  const int64_t resizing_bytes = keeps_views ? 3 * view_bytes : 0;
  lease_for_decoding(memory,
                     kept_view_bytes_ + static_cast<int64_t>(image.header.decoding_bytes) + resizing_bytes,
                     *image.attachment);
  try {
    RgbImage pixels = decode_image(input.file);
    encoder_->note_decoded(input.digest);
    if (!keeps_views) return;
    input.views = encoder_->processor().views_of(std::move(pixels), input.layout);
    kept_view_bytes_ += view_bytes;
  } catch (const Error& error) {
    leave_out(*image.attachment, error.what());
  }
}

// The line breaks that join a message's parts are for text. Templates put nothing beside an image.
std::string Attachments::content_of(const Message& message) const {
  std::string content;
  std::string_view rest = message.content;
  for (const Attachment& attachment : message.attachments) {
    const size_t mark = rest.find(kImageMark);
    STOKER_CHECK(mark != std::string_view::npos);
    content += rest.substr(0, mark);
    rest.remove_prefix(mark + 1);
    if (const auto placeholder = placeholders_.find(&attachment); placeholder != placeholders_.end()) {
      content += placeholder->second;
      continue;
    }
    if (content.ends_with('\n')) content.pop_back();
    content += kImageMark;
    if (rest.starts_with('\n')) rest.remove_prefix(1);
  }
  return content.append(rest);
}

void Attachments::expand(std::vector<TokenId>& prompt) {
  if (images_.empty()) return;
  const VisionSpec& vision = encoder_->spec();
  const TokenId placeholder =
      vision.placeholder_id.value_or(model_.tokenizer().find_added(vision.placeholder).value_or(-1));
  if (const auto shown = std::ranges::count(prompt, placeholder); shown != std::ssize(images_)) {
    refuse_field(
        field_,
        fmt::format(
            "has {} image{}, but the chat template writes {} {} times. Use a template that shows images",
            images_.size(), images_.size() == 1 ? "" : "s", vision.placeholder, shown));
  }
  auto image = images_.begin();
  for (const TokenId token : std::exchange(prompt, {})) {
    if (token == placeholder) {
      append_tokens(*image++, placeholder, prompt);
    } else {
      prompt.push_back(token);
    }
  }
}

void Attachments::append_tokens(Image& image, TokenId placeholder, std::vector<TokenId>& prompt) const {
  const ImageLayout& layout = image.input.layout;
  const Tokenizer& tokenizer = model_.tokenizer();
  std::vector<TokenId> frame{placeholder};
  if (encoder_->processor().tiling)
    frame = tokenizer.encode(tiled_image_text(layout.tiles, tokenizer.bytes(placeholder)));
  for (const TokenId token : frame) {
    if (token == placeholder) image.view_positions.push_back(static_cast<int>(prompt.size()));
    prompt.insert(prompt.end(), token == placeholder ? layout.tokens_per_view() : 1, token);
  }
  if (std::ssize(image.view_positions) != layout.views())
    refuse_field(field_, "has an image, but the model's tokenizer lacks the token for one");
}

uint64_t Attachments::held_bytes() const {
  uint64_t bytes = kept_view_bytes_;
  for (const Image& image : images_) bytes += image.input.file.size();
  return bytes;
}

std::vector<InputEmbeddings> Attachments::take_embeddings() {
  std::vector<InputEmbeddings> embeddings;
  for (Image& image : std::exchange(images_, {})) {
    const int count = image.input.layout.tokens_per_view();
    const int grid_columns = encoder_->spec().has_grid_positions ? image.input.layout.tokens.width : 0;
    const auto source = encoder_->source_of(std::move(image.input));
    for (int view = 0; view < std::ssize(image.view_positions); ++view)
      embeddings.push_back({image.view_positions[view], count, source, view * count, grid_columns});
  }
  return embeddings;
}

}  // namespace stoker
