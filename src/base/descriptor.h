#pragma once

#include <utility>

#include <unistd.h>

namespace stoker {

// Closes its file when it dies.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int number() const { return number_; }  // Negative if opening failed.

 private:
  int number_;
};

}  // namespace stoker
