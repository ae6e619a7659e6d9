#pragma once

#include <cstddef>

namespace gradpool {

// A transfer of this size cannot stay in the caches, even if it is about to be read.
inline constexpr size_t kTooLargeForCaches = size_t{8} << 20;

// Writing `past_caches` spares fetching each line, often from another core, only to overwrite it.
void CopyBytes(std::byte* out, const std::byte* in, size_t size, bool past_caches);

}  // namespace gradpool
