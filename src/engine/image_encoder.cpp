#include "engine/image_encoder.h"

#include <algorithm>
#include <future>
#include <utility>

#include <sys/resource.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/units.h"
#include "device/host_memory.h"
#include "image/decode.h"
#include "plan/vision_plan.h"
#include "runner/vision_runner.h"

namespace stoker {
namespace {

constexpr size_t kRememberedImages = 8192;

// A GPU may run one stream's large kernel to its end before the other stream's next. So a step of hundreds of
// kernels could last as long as the whole image, unless the encoder paused this often.
constexpr Seconds kLongestTurn{0.03};

// On the CPU the encoder's threads compete with the engine's for the same cores, and should lose. Linux keeps
// a priority for each thread, which the threads that it starts inherit.
void yield_cores_to_engine() {
  constexpr int kNicer = 10;
  const auto thread = static_cast<id_t>(gettid());
  setpriority(PRIO_PROCESS, thread, getpriority(PRIO_PROCESS, thread) + kNicer);
}

class ImageSource final : public EmbeddingSource {
 public:
  ImageSource(std::shared_ptr<EmbeddingCache> cache, InputImage image)
      : cache_(std::move(cache)), image_(std::make_shared<const InputImage>(std::move(image))) {}

  const Digest& digest() const override { return image_->digest; }
  std::shared_ptr<const Claim> claim() const override { return cache_->claim(image_); }

 private:
  std::shared_ptr<EmbeddingCache> cache_;
  std::shared_ptr<const InputImage> image_;
};

template <typename Range>
void add_counted(Sha256& hash, const Range& part) {
  const std::array size{std::size(part)};
  hash.add(std::as_bytes(std::span(size))).add(std::as_bytes(std::span(part)));
}

}  // namespace

ImageEncoder::ImageEncoder(std::shared_ptr<const VisionSpec> vision, const VisionOptions& settled,
                           const Digest& fingerprint, const MakeDevice& make_device,
                           const StartOptions& start)
    : vision_(std::move(vision)),
      processor_(processor_for(*vision_, settled)),
      cache_(
          std::make_shared<EmbeddingCache>(image_cache_bytes(*vision_, settled), vision_->embedding_width)) {
  std::promise<std::string> promised;
  std::future<std::string> arithmetic_version = promised.get_future();
  thread_ = std::jthread([&, loaded = std::move(promised)](const std::stop_token& stop) mutable {
    std::unique_ptr<VisionRunner> runner;
    try {
      if (settled.place == VisionOptions::Place::kCpu) yield_cores_to_engine();
      runner = std::make_unique<VisionRunner>(*vision_, processor_, make_device(), start);
      if (runner->device().is_asynchronous()) warm_up(*runner);
    } catch (...) {
      return loaded.set_exception(std::current_exception());
    }
    loaded.set_value(runner->device().arithmetic_version());
    serve(*runner, stop);
  });
  Sha256 hash;
  add_counted(hash, arithmetic_version.get());
  add_counted(hash, fingerprint);
  add_counted(hash, std::array{vision_->statistics});
  add_counted(hash, std::array{processor_.filter});
  fingerprint_ = hash.finish();
}

// So that a card that cannot run the encoder fails at start-up, and the first image waits for few kernels to
// load.
void ImageEncoder::warm_up(VisionRunner& runner) const {
  const int tokens = std::min(64, processor_.usual_most_tokens());
  const ImageLayout layout = processor_.with_tokens(std::nullopt, tokens).layout_of({1024, 1024});
  std::vector<float> rows(static_cast<size_t>(layout.tokens_per_view()) * vision_->embedding_width);
  runner.encode(RgbImage(layout.view), rows, [] { return true; });
}

Digest ImageEncoder::digest_of(std::string_view file, const ImageLayout& layout, std::string_view salt,
                               TenantId tenant) const {
  Sha256 hash;
  add_counted(hash, fingerprint_);
  add_counted(hash, std::array{tenant});
  add_counted(hash, salt);
  add_counted(hash, layout.resizes);
  add_counted(hash, std::array{layout.view, layout.tiles});
  add_counted(hash, file);
  return hash.finish();
}

bool ImageEncoder::is_known_to_decode(const Digest& digest) const {
  const std::scoped_lock lock(mutex_);
  return decoded_[0].contains(digest) || decoded_[1].contains(digest);
}

void ImageEncoder::note_decoded(const Digest& digest) {
  const std::scoped_lock lock(mutex_);
  if (decoded_[0].size() == kRememberedImages) decoded_[1] = std::exchange(decoded_[0], {});
  decoded_[0].insert(digest);
}

std::shared_ptr<const EmbeddingSource> ImageEncoder::source_of(InputImage image) const {
  return std::make_shared<ImageSource>(cache_, std::move(image));
}

void ImageEncoder::on_progress(std::function<void()> wake) {
  const std::scoped_lock lock(mutex_);
  wake_ = std::move(wake);
}

void ImageEncoder::note_step(bool has_more_work) {
  const std::scoped_lock lock(mutex_);
  ++engine_steps_;
  is_engine_busy_ = has_more_work;
  stepped_.notify_all();
}

void ImageEncoder::throw_if_failed() const {
  const std::scoped_lock lock(mutex_);
  if (failure_) fail("The vision encoder has failed: {}", *failure_);
}

void ImageEncoder::serve(VisionRunner& runner, const std::stop_token& stop) try {
  while (EmbeddingCache::Entry* entry = cache_->begin_next(stop)) {
    const bool is_made = encode(runner, *entry, stop);
    encoded_images_ += is_made ? 1 : 0;
    cache_->finish(*entry, is_made);
    report(std::nullopt);
  }
} catch (const std::exception& error) {
  report(error.what());
}

// False if it was given up, because nobody waits for it any more.
bool ImageEncoder::encode(VisionRunner& runner, EmbeddingCache::Entry& entry, const std::stop_token& stop) {
  const Clock::time_point start = Clock::now();
  const InputImage& image = *entry.image;
  std::vector<RgbImage> made;
  if (image.views.empty()) made = processor_.views_of(decode_image(image.file), image.layout);
  const std::vector<RgbImage>& views = made.empty() ? image.views : made;
  entry.memory = map_memory(sizeof(float) * entry.numbers);

  Clock::time_point turn_start = Clock::now();
  const auto goes_on = [&] {
    if (runner.device().is_asynchronous() && Clock::now() - turn_start > kLongestTurn) {
      let_engine_step(stop);
      turn_start = Clock::now();
    }
    return entry.claims > 0 && !stop.stop_requested();
  };
  const size_t each = entry.numbers / views.size();
  for (size_t i = 0; i < views.size(); ++i) {
    if (!runner.encode(views[i], entry.rows().subspan(i * each, each), goes_on)) return false;
  }
  log::debug("Encoded an image of {} tokens in {:.3f} s.", image.layout.all_tokens(),
             Seconds(Clock::now() - start).count());
  return true;
}

void ImageEncoder::let_engine_step(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  stepped_.wait(lock, stop,
                [this, seen = engine_steps_] { return !is_engine_busy_ || engine_steps_ != seen; });
}

void ImageEncoder::report(std::optional<std::string> failure) {
  std::unique_lock lock(mutex_);
  failure_ = std::move(failure);
  const std::function<void()> wake = wake_;
  lock.unlock();
  if (wake) wake();
}

}  // namespace stoker
