#pragma once

#include <cstddef>

namespace gradpool {

// Copies one part of a transfer of `whole_size` bytes. If the whole is large it writes past the
// caches, which spares fetching each line, often from another core, only to overwrite it.
void CopyPart(std::byte* out, const std::byte* in, size_t size, size_t whole_size);

}  // namespace gradpool
