#pragma once

#include <unistd.h>

#include <utility>

namespace gradpool {

// Owns a file descriptor. A negative one stands for none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) close(number_);
  }

  bool is_open() const { return number_ >= 0; }
  int number() const { return number_; }
  // The caller then owns it.
  int Release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

}  // namespace gradpool
