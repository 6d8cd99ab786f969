#include "image/codecs.h"

#include <algorithm>
#include <memory>
#include <new>

#include <spng.h>
#include <turbojpeg.h>
#include <webp/demux.h>

#include "base/error.h"
#include "image/exif.h"

namespace stoker::codecs {
namespace {

template <auto Free>
struct FreeWith {
  void operator()(auto* held) const { Free(held); }
};

template <typename T, auto Free>
using Handle = std::unique_ptr<T, FreeWith<Free>>;

const uint8_t* bytes_of(std::string_view file) { return reinterpret_cast<const uint8_t*>(file.data()); }

// From four channels to three. `blend` gets each of the first three with the fourth, and returns 255 times
// the result.
RgbImage flatten(const uint8_t* from, ImageSize size, auto blend) {
  RgbImage image(size);
  uint8_t* to = image.bytes.data();
  for (int64_t left = size.pixels(); left > 0; --left, from += 4) {
    for (int channel = 0; channel < RgbImage::kChannels; ++channel)
      *to++ = static_cast<uint8_t>((blend(from[channel], from[3]) + 127) / 255);
  }
  return image;
}

RgbImage on_white(const uint8_t* rgba, ImageSize size) {
  return flatten(rgba, size,
                 [](unsigned color, unsigned alpha) { return color * alpha + 255 * (255 - alpha); });
}

class PngReader {
 public:
  explicit PngReader(std::string_view file) {
    if (!context_) throw std::bad_alloc();
    // Text and colour profiles are compressed too, and could unpack to any size.
    constexpr size_t kMostChunkBytes = 32 << 20;
    check(spng_set_chunk_limits(context_.get(), kMostChunkBytes, kMostChunkBytes));
    check(spng_set_png_buffer(context_.get(), file.data(), file.size()));
    check(spng_get_ihdr(context_.get(), &header_));
  }

  ImageSize size() const { return {static_cast<int>(header_.width), static_cast<int>(header_.height)}; }

  bool is_opaque() const {
    spng_trns transparent{};
    return header_.color_type != SPNG_COLOR_TYPE_GRAYSCALE_ALPHA &&
           header_.color_type != SPNG_COLOR_TYPE_TRUECOLOR_ALPHA &&
           spng_get_trns(context_.get(), &transparent) == SPNG_ECHUNKAVAIL;
  }

  void decode(std::vector<uint8_t>& pixels, spng_format format) {
    check(spng_decode_image(context_.get(), pixels.data(), pixels.size(), format, SPNG_DECODE_TRNS));
  }

 private:
  static void check(int status) {
    if (status != 0) fail("{}", spng_strerror(status));
  }

  Handle<spng_ctx, spng_ctx_free> context_{spng_ctx_new(0)};
  spng_ihdr header_{};
};

class JpegReader {
 public:
  explicit JpegReader(std::string_view file) : file_(file) {
    if (!handle_) throw std::bad_alloc();
    int subsampling = 0;
    check(tjDecompressHeader3(handle_.get(), bytes_of(file), file.size(), &size_.width, &size_.height,
                              &subsampling, &color_space_));
  }

  ImageSize size() const { return size_; }
  bool is_cmyk() const { return color_space_ == TJCS_CMYK || color_space_ == TJCS_YCCK; }

  // Each scan of a progressive file takes a pass over the image, so their number is limited.
  void decode(std::vector<uint8_t>& pixels, TJPF format) {
    check(tjDecompress2(handle_.get(), bytes_of(file_), file_.size(), pixels.data(), size_.width, /*pitch=*/0,
                        size_.height, format, TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS));
  }

 private:
  // Cameras write files that draw these. But a file that is cut short draws only a warning too.
  static constexpr std::string_view kHarmlessWarnings[] = {
      "extraneous bytes", "Invalid SOS parameters", "unknown JFIF revision", "Unknown Adobe color transform"};

  void check(int status) const {
    if (status == 0) return;
    const bool is_warning = tjGetErrorCode(handle_.get()) == TJERR_WARNING;
    const std::string_view message = tjGetErrorStr2(handle_.get());
    const auto is_said = [&](std::string_view words) {
      return message.find(words) != std::string_view::npos;
    };
    if (!is_warning || std::ranges::none_of(kHarmlessWarnings, is_said)) fail("{}", message);
  }

  Handle<void, tjDestroy> handle_{tjInitDecompress()};
  std::string_view file_;
  ImageSize size_;
  int color_space_ = TJCS_RGB;
};

}  // namespace

StoredHeader read_png_header(std::string_view file) { return {PngReader(file).size(), find_png_exif(file)}; }

RgbImage decode_png(std::string_view file, ImageSize size) {
  PngReader reader(file);
  if (reader.is_opaque()) {
    RgbImage image(size);
    reader.decode(image.bytes, SPNG_FMT_RGB8);
    return image;
  }
  std::vector<uint8_t> rgba(4 * size.pixels());
  reader.decode(rgba, SPNG_FMT_RGBA8);
  return on_white(rgba.data(), size);
}

StoredHeader read_jpeg_header(std::string_view file) {
  return {JpegReader(file).size(), find_jpeg_exif(file)};
}

RgbImage decode_jpeg(std::string_view file, ImageSize size) {
  JpegReader reader(file);
  if (!reader.is_cmyk()) {
    RgbImage image(size);
    reader.decode(image.bytes, TJPF_RGB);
    return image;
  }
  std::vector<uint8_t> inks(4 * size.pixels());
  reader.decode(inks, TJPF_CMYK);
  // As Adobe writes them, 255 stands for no ink.
  return flatten(inks.data(), size, [](unsigned color, unsigned black) { return color * black; });
}

StoredHeader read_webp_header(std::string_view file) {
  const WebPData data{bytes_of(file), file.size()};
  const Handle<WebPDemuxer, WebPDemuxDelete> chunks(WebPDemux(&data));
  if (!chunks) fail("its chunks are cut short or invalid");
  StoredHeader header{.size = {static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH)),
                               static_cast<int>(WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT))}};
  if (WebPChunkIterator exif{}; WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    header.exif = {reinterpret_cast<const char*>(exif.chunk.bytes), exif.chunk.size};
    WebPDemuxReleaseChunkIterator(&exif);
  }
  return header;
}

// This decoder takes a still image for an animation of one frame.
RgbImage decode_webp(std::string_view file, ImageSize size) {
  const WebPData data{bytes_of(file), file.size()};
  const Handle<WebPAnimDecoder, WebPAnimDecoderDelete> decoder(WebPAnimDecoderNew(&data, nullptr));
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0)
    fail("its pixels are invalid");
  return on_white(rgba, size);
}

}  // namespace stoker::codecs
