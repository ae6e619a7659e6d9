#include "base/memory/copy.h"

#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace gradpool {
namespace {

constexpr size_t kLineBytes = 64;

}  // namespace

Copier::~Copier() {
#ifdef __SSE2__
  if (past_caches_) _mm_sfence();
#endif
}

void Copier::Copy(std::byte* out, const std::byte* in, size_t size) const {
#ifdef __SSE2__
  if (past_caches_ && (reinterpret_cast<uintptr_t>(out) | size) % kLineBytes == 0) {
    for (size_t line = 0; line < size; line += kLineBytes) {
      for (size_t at = 0; at < kLineBytes; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(out + line + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + line + at)));
      }
    }
    return;
  }
#endif
  std::memcpy(out, in, size);
}

void CopyBytes(std::byte* out, const std::byte* in, size_t size, bool past_caches) {
  size_t done = 0;
  if (past_caches && size >= 64 * kLineBytes) {
    const size_t head = -reinterpret_cast<uintptr_t>(out) % kLineBytes;
    done = size - (size - head) % kLineBytes;
    std::memcpy(out, in, head);
    Copier(past_caches).Copy(out + head, in + head, done - head);
  }
  if (done < size) std::memcpy(out + done, in + done, size - done);
}

}  // namespace gradpool
