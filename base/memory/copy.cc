#include "base/memory/copy.h"

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace gradpool {

void CopyBytes(std::byte* out, const std::byte* in, size_t size,
               [[maybe_unused]] bool past_caches) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  if (past_caches && size >= 64 * kLine) {
    done = -reinterpret_cast<uintptr_t>(out) % kLine;
    std::memcpy(out, in, done);
    for (; done + kLine <= size; done += kLine) {
      for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(out + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + at)));
      }
    }
    _mm_sfence();
  }
#endif
  if (done < size) std::memcpy(out + done, in + done, size - done);
}

}  // namespace gradpool
