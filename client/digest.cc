#include "client/digest.h"

#include <functional>
#include <string_view>
#include <vector>

#include "base/scramble.h"

namespace gradpool::client {
namespace {

// More often at the start, so that a mistake is soon told of.
constexpr int64_t kEarlySteps = 64;
constexpr int64_t kEarlyEvery = 4;
constexpr int64_t kLaterEvery = 32;
// Of larger gradients, evenly spaced blocks are hashed.
constexpr size_t kMostBytes = size_t{512} << 10;
constexpr size_t kBlockBytes = 1024;

std::string_view BytesOf(const Tensor& tensor) {
  if (tensor.is_outline()) return {};
  return {reinterpret_cast<const char*>(tensor.data()), tensor.byte_size()};
}

}  // namespace

uint64_t DigestOf(const NamedGradients& gradients, int64_t local_step) {
  if (local_step % (local_step < kEarlySteps ? kEarlyEvery : kLaterEvery) != 0) return 0;
  std::vector<std::string_view> parts;
  size_t total = 0;
  for (const auto& [name, gradient] : gradients) {
    const auto* slices = std::get_if<IndexedSlices>(&gradient);
    if (slices != nullptr) parts.push_back(BytesOf(slices->indices));
    parts.push_back(BytesOf(slices != nullptr ? slices->values : std::get<Tensor>(gradient)));
    total += parts.back().size();
  }
  const size_t stride = kBlockBytes * (1 + total / kMostBytes);
  uint64_t digest = 0;
  bool is_zero = true;
  for (const std::string_view part : parts) {
    for (size_t at = 0; at < part.size(); at += stride) {
      const std::string_view block = part.substr(at, kBlockBytes);
      is_zero = is_zero && block.find_first_not_of('\0') == std::string_view::npos;
      digest = Scramble(digest + std::hash<std::string_view>()(block));
    }
  }
  return is_zero ? 0 : digest;
}

}  // namespace gradpool::client
