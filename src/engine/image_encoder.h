#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <thread>

#include "base/tenant.h"
#include "engine/embedding_cache.h"
#include "models/vision/vision_spec.h"
#include "plan/vision_options.h"
#include "runner/start_options.h"

namespace stoker {

class VisionRunner;

// Encodes images beside the engine, on a thread and a stream of its own, when the scheduler claims their
// embeddings. Safe from any thread.
class ImageEncoder {
 public:
  using MakeDevice = std::function<std::unique_ptr<Device>()>;

  // Returns when the weights are loaded. `fingerprint` stands for them, if keys outlast the process and the
  // model's own fingerprint does not. Throws Error.
  ImageEncoder(std::shared_ptr<const VisionSpec> vision, const VisionOptions& settled,
               const Digest& fingerprint, const MakeDevice& make_device, const StartOptions& start);

  const VisionSpec& spec() const { return *vision_; }
  const ImageProcessor& processor() const { return processor_; }

  // Stands for the file, and for all else that its embeddings depend on. Like cached tokens, they are shared
  // only within a salt and a tenant, or their timing would tell what others have sent.
  Digest digest_of(std::string_view file, const ImageLayout& layout, std::string_view salt,
                   TenantId tenant) const;

  // Which images have lately been found to decode. Those in a history need not be decoded again to know that.
  bool is_known_to_decode(const Digest& digest) const;
  void note_decoded(const Digest& digest);

  std::shared_ptr<const EmbeddingSource> source_of(InputImage image) const;

  uint64_t encoded_images() const { return encoded_images_; }

  // The rest is for the engine. `wake` is called whenever an image is encoded, or the device has failed.
  void on_progress(std::function<void()> wake);
  void note_step(bool has_more_work);
  void throw_if_failed() const;

 private:
  using Clock = std::chrono::steady_clock;

  void warm_up(VisionRunner& runner) const;
  void serve(VisionRunner& runner, const std::stop_token& stop);
  bool encode(VisionRunner& runner, EmbeddingCache::Entry& entry, const std::stop_token& stop);
  void let_engine_step(const std::stop_token& stop);
  void report(std::optional<std::string> failure);

  const std::shared_ptr<const VisionSpec> vision_;
  const ImageProcessor processor_;
  const std::shared_ptr<EmbeddingCache> cache_;
  Digest fingerprint_{};
  std::atomic<uint64_t> encoded_images_ = 0;

  mutable std::mutex mutex_;  // Guards this group.
  std::condition_variable_any stepped_;
  std::array<std::set<Digest>, 2> decoded_;  // The newer first. When that is full, the older is forgotten.
  std::function<void()> wake_;
  std::optional<std::string> failure_;
  uint64_t engine_steps_ = 0;
  bool is_engine_busy_ = false;

  std::jthread thread_;  // Last, so that it ends before all that it uses.
};

}  // namespace stoker
