#include "checkpoint/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "absl/strings/str_format.h"

namespace gradpool::checkpoint {

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::Add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

std::string Checksum::digits() const {
  return absl::StrFormat("%016x", XXH3_64bits_digest(&state_->hash));
}

std::string Checksum::Of(std::string_view text) {
  Checksum checksum;
  checksum.Add(std::as_bytes(std::span(text)));
  return checksum.digits();
}

}  // namespace gradpool::checkpoint
