#include "hub/headers.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>

#include <nlohmann/json.hpp>

#include "formats/gguf.h"
#include "formats/safetensors.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFirstRangeBytes = 256 * kKiB;
constexpr uint64_t kMostHeaderBytes = 64 * kMiB;  // The largest vocabularies take a quarter of it.

class ScratchFolder {
 public:
  ScratchFolder() {
    if (mkdtemp(path_.data()) == nullptr) {
      fail("cannot create {}: {}. Set TMPDIR to a writable folder.", path_, std::strerror(errno));
    }
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_ = fs::temp_directory_path() / "stoker-XXXXXX";
};

// As long as the remote file, with holes where nothing was fetched, so that the usual readers take it.
class SparseCopy {
 public:
  SparseCopy(const RemoteRepository& remote, std::string name, fs::path path)
      : remote_(remote), name_(std::move(name)), path_(std::move(path)) {
    const std::optional<uint64_t> size = remote_.describe(name_).size;
    if (!size) fail("the hub does not tell the size of {}. Check HF_ENDPOINT.", excerpt(name_));
    size_ = *size;
    fs::create_directories(path_.parent_path());
    std::ofstream(path_).close();
    fs::resize_file(path_, size_);
  }

  // A header does not always state its length, so ever more is fetched until the tensors start within it.
  void fetch_header() const {
    for (uint64_t begin = 0, end = kFirstRangeBytes;; begin = std::exchange(end, 4 * end)) {
      fetch(begin, std::min(end, size_));
      if (holds_header(end)) return;
    }
  }

 private:
  bool holds_header(uint64_t fetched) const {
    const ModelFile file(path_);
    const bool is_gguf = name_.ends_with(".gguf");
    const bool may_follow = fetched < std::min(size_, kMostHeaderBytes) &&
                            (is_gguf ? file.content().starts_with("GGUF") : file.content()[8] == '{');
    std::vector<StoredTensor> tensors;
    try {
      nlohmann::json metadata;
      tensors = is_gguf ? read_gguf(file, metadata) : read_safetensors(file);
    } catch (const Error&) {
      if (may_follow) return false;
      throw;
    }
    const auto offset_of = [&](const StoredTensor& tensor) -> uint64_t {
      return reinterpret_cast<const char*>(tensor.bytes.data()) - file.content().data();
    };
    const auto starts_within = [&](const StoredTensor& tensor) { return offset_of(tensor) <= fetched; };
    if (may_follow && std::ranges::none_of(tensors, starts_within)) return false;

    // GGUF keeps Llama 3's position settings in a tensor.
    const auto factors = std::ranges::find(tensors, "rope_freqs.weight", &StoredTensor::name);
    if (factors != tensors.end()) {
      fetch(offset_of(*factors), offset_of(*factors) + std::min(factors->bytes.size(), kFirstRangeBytes));
    }
    return true;
  }

  void fetch(uint64_t begin, uint64_t end) const {
    if (begin == end) return;
    struct Enough {};
    std::ofstream file(path_, std::ios::in | std::ios::binary);
    std::optional<uint64_t> position;
    const auto store = [&](const ClientResponse& response, std::string_view piece) {
      if (!position) position = response.status == 206 ? begin : 0;
      file.seekp(static_cast<std::streamoff>(*position)) << piece;
      *position += piece.size();
      if (*position > end) throw Enough{};  // NOLINT: a server that ignores ranges would send it all.
    };
    try {
      remote_.download(name_, begin, store, end);
    } catch (const Enough&) {  // NOLINT(bugprone-empty-catch)
    }
    if (position < end) throw NetworkError(fmt::format("{} came cut short", excerpt(name_)));
    if (!file.flush()) fail("cannot write {}. Set TMPDIR to a folder that has room.", path_.string());
  }

  const RemoteRepository& remote_;
  std::string name_;
  fs::path path_;
  uint64_t size_ = 0;
};

void fetch_settings(const RemoteRepository& remote, const std::string& name, const fs::path& path) {
  fs::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  remote.download(name, 0, [&](const ClientResponse&, std::string_view piece) {
    if (!(file << piece) || static_cast<uint64_t>(file.tellp()) > kMostHeaderBytes) {
      fail("cannot keep {} in {}: it is too large.", excerpt(name), path.parent_path().string());
    }
  });
}

}  // namespace

Checkpoint fetch_headers(const HubName& name, const RemoteRepository& remote) {
  const ScratchFolder scratch;  // Mapped files outlive their names.
  return Checkpoint(gather_model(name, remote.files(), [&](const std::string& file) {
    fs::path path = scratch.path() / name.repository / file;
    if (file.ends_with(".gguf") || file.ends_with(".safetensors")) {
      SparseCopy(remote, file, path).fetch_header();
    } else if (file == "config.json" || file == kSafetensorsIndex) {
      fetch_settings(remote, file, path);
    }
    return path;
  }));
}

}  // namespace stoker
