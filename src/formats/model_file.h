#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/stored_tensor.h"

namespace stoker {

// One file of a model, mapped read-only. Its bytes stay in place when the object moves.
class ModelFile {
 public:
  // Throws Error if the file is unreadable, or a Git LFS pointer.
  explicit ModelFile(const std::filesystem::path& path);

  const std::string& name() const { return name_; }  // The path, for messages.
  std::string_view content() const { return {mapping_.get(), mapping_.get_deleter().size}; }

  // The tensor whose data starts `offset` bytes after `data_start`. All arguments come from a header and
  // are not trusted: throws Error unless they describe whole blocks inside the file.
  StoredTensor tensor(std::string name, DType type, std::span<const uint64_t> shape, uint64_t data_start,
                      uint64_t offset) const;

  [[noreturn]] void fail_corrupt(std::string_view reason) const;
  [[noreturn]] void fail_cut_short(std::string_view part, uint64_t end_of_part) const;

 private:
  struct Unmap {
    size_t size;
    void operator()(char* start) const;
  };

  std::string name_;
  std::unique_ptr<char, Unmap> mapping_{nullptr, Unmap{0}};
};

// Text from a file, made fit for a message: short, and free of control characters.
std::string excerpt(std::string_view text);

}  // namespace stoker
