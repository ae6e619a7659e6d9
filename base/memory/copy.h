#pragma once

#include <cstddef>

namespace gradpool {

// A transfer of this size cannot stay in the caches, even if it is about to be read.
inline constexpr size_t kTooLargeForCaches = size_t{8} << 20;

// Writing `past_caches` spares fetching each line, often from another core, only to overwrite it.
void CopyBytes(std::byte* out, const std::byte* in, size_t size, bool past_caches);

// For many short copies, as of rows. Those that fill whole cache lines go `past_caches`, and other
// threads are sure to see them only once the copier has been destroyed.
class Copier {
 public:
  explicit Copier(bool past_caches) : past_caches_(past_caches) {}
  ~Copier();
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  void Copy(std::byte* out, const std::byte* in, size_t size) const;

 private:
  [[maybe_unused]] const bool past_caches_;
};

}  // namespace gradpool
