#include "hub/headers.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>

#include <nlohmann/json.hpp>

#include "formats/gguf.h"
#include "formats/model_folder.h"
#include "formats/safetensors.h"
#include "hub/selection.h"

namespace stoker {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFirstRangeBytes = 256 * kKiB;
constexpr uint64_t kMostHeaderBytes = 64 * kMiB;  // The largest vocabularies take a quarter of it.

class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) : path_(parent / "stoker-XXXXXX") {
    fs::create_directories(parent);
    if (mkdtemp(path_.data()) == nullptr) {
      throw fs::filesystem_error("cannot create", path_, {errno, std::generic_category()});
    }
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  fs::path path() const { return path_; }

 private:
  std::string path_;
};

// As long as the remote file, with holes where nothing was fetched, so that the usual readers take it.
class SparseCopy {
 public:
  SparseCopy(const RemoteRepository& remote, const std::string& name, fs::path path)
      : remote_(remote), file_(remote.describe(name)), path_(std::move(path)) {
    if (!file_.size) fail("the hub does not tell the size of {}. Check HF_ENDPOINT.", excerpt(name));
    std::ofstream(path_).close();
    fs::resize_file(path_, *file_.size);
  }

  // A header does not always state its length, so ever more is fetched until the tensors start within it.
  void fetch_header() const {
    for (uint64_t begin = 0, end = kFirstRangeBytes;; begin = std::exchange(end, 4 * end)) {
      fetch(begin, end);
      if (holds_header(end)) return;
    }
  }

 private:
  bool holds_header(uint64_t fetched) const {
    const ModelFile file(path_);
    const bool is_gguf = file_.name.ends_with(".gguf");
    const bool may_follow = fetched < std::min(*file_.size, kMostHeaderBytes) &&
                            (is_gguf ? file.content().starts_with("GGUF") : file.content()[8] == '{');
    std::vector<StoredTensor> tensors;
    try {
      nlohmann::json metadata;
      tensors = is_gguf ? read_gguf(file, metadata) : read_safetensors(file);
    } catch (const UnknownTensorType&) {
      return true;  // The settings come before the tensors.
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
    std::ofstream copy(path_, std::ios::in | std::ios::binary);
    copy.seekp(static_cast<std::streamoff>(begin));
    remote_.download(file_, begin, end, [&](std::string_view piece) { copy << piece; });
    if (!copy.flush()) throw fs::filesystem_error("cannot write", path_, {errno, std::generic_category()});
  }

  const RemoteRepository& remote_;
  RemoteFile file_;
  fs::path path_;
};

// Leaves the file empty unless it is needed to find and read the headers.
void fetch_settings(const RemoteRepository& remote, const std::string& name, const fs::path& path) {
  std::ofstream copy(path, std::ios::binary);
  const bool is_for_plans =
      std::ranges::count(kPoolingFiles, name) + std::ranges::count(kProcessorFiles, name) > 0;
  if (name != kConfigFile && !names_safetensors_index(name) && !is_for_plans) return;
  remote.download(remote.describe(name), 0, kEndOfFile, [&](std::string_view piece) {
    if (!(copy << piece) || static_cast<uint64_t>(copy.tellp()) > kMostHeaderBytes) {
      fail("cannot keep {} in {}: it is too large.", excerpt(name), path.parent_path().string());
    }
  });
}

using PlaceFile = std::function<void(const std::string& file, const fs::path& path)>;

Checkpoint open_sparse_copy(const RemoteRepository& remote, const std::string& chosen,
                            const ScratchFolder& scratch, const PlaceFile& place_small_file) {
  const fs::path model = gather_model(chosen, remote.files(), [&](const std::string& file) {
    fs::path path = scratch.path() / remote.name() / file;
    fs::create_directories(path.parent_path());
    if (holds_weights(file)) {
      SparseCopy(remote, file, path).fetch_header();
    } else {
      place_small_file(file, path);
    }
    return path;
  });
  return Checkpoint(model, /*shown_path=*/model.lexically_relative(scratch.path()));
}

}  // namespace

Checkpoint fetch_headers(const RemoteRepository& remote, const std::string& chosen) try {
  const ScratchFolder scratch(fs::temp_directory_path());  // Mapped files outlive their names.
  return open_sparse_copy(remote, chosen, scratch, [&](const std::string& file, const fs::path& path) {
    fetch_settings(remote, file, path);
  });
} catch (const fs::filesystem_error& error) {
  fail("cannot write {}: {}. Set TMPDIR to a folder that is writable and has room.", error.path1().string(),
       error.code().message());
}

void check_headers(const RemoteRepository& remote, const std::string& chosen, const fs::path& snapshot,
                   const HeaderCheck& check) {
  // In the cache, because a server's container may have no other folder that is writable.
  const ScratchFolder scratch(snapshot.parent_path().parent_path());
  check(open_sparse_copy(remote, chosen, scratch, [&](const std::string& file, const fs::path& path) {
    fs::create_symlink(fs::absolute(snapshot / file), path);
  }));
}

}  // namespace stoker
