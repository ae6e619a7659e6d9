#pragma once

#include <cstddef>

namespace gradpool {

// Copies one part of a transfer of `whole_size` bytes. If the whole cannot stay in the caches it
// writes past them, which spares reading each line that is about to be overwritten.
void CopyPart(std::byte* out, const std::byte* in, size_t size, size_t whole_size);

}  // namespace gradpool
