#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace gradpool::checkpoint {

inline constexpr size_t kChecksumDigits = 16;

// XXH3's 64 bits, in lower-case hexadecimal. It finds accidents, and would not find a forgery.
class Checksum {
 public:
  Checksum();
  ~Checksum();

  void Add(std::span<const std::byte> bytes);
  std::string digits() const;

  static std::string Of(std::string_view text);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradpool::checkpoint
