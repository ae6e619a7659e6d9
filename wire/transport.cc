#include "gradpool/transport.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text/text.h"
#include "wire/frames/codecs.h"

namespace gradpool {
namespace {

constexpr const char* kTransportNames[] = {"auto", "grpc", "shm", "network"};  // As in the enum.

std::string Tidy(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(std::string(text)));
}

// False if the word is unknown, or says what an earlier one has said.
bool ReadWord(absl::string_view word, Compression& compression) {
  using enum Compression::Gradients;
  if (word == "bfloat16" || word == "float16") {
    if (compression.round_to) return false;
    compression.round_to = word == "float16" ? DType::kFloat16 : DType::kBFloat16;
    return true;
  }
  if (compression.gradients != kWhole) return false;
  compression.gradients = word == "int8" ? kInt8 : word == "int4" ? kInt4 : kTopK;
  return compression.gradients != kTopK || word == "top-k" ||
         (absl::ConsumePrefix(&word, "top-k:") && absl::SimpleAtod(word, &compression.top_k_share));
}

}  // namespace

const char* TransportName(Transport transport) {
  return kTransportNames[static_cast<size_t>(transport)];
}

absl::StatusOr<Transport> ParseTransport(std::string_view name) {
  const auto* const found = std::ranges::find(kTransportNames, Tidy(name));
  if (found != std::end(kTransportNames)) return static_cast<Transport>(found - kTransportNames);
  return InvalidArgument("transport is %s; it must be network, auto, grpc or shm", Quote(name));
}

absl::StatusOr<Compression> ParseCompression(std::string_view text) {
  Compression compression;
  const std::string tidy = Tidy(text);
  if (tidy == "none") return compression;
  for (const absl::string_view word : absl::StrSplit(tidy, '+')) {
    if (ReadWord(absl::StripAsciiWhitespace(word), compression)) continue;
    return InvalidArgument(
        "compression is %s; it must be none, bfloat16, float16, int8, int4, top-k or top-k:SHARE, "
        "or a 16-bit type and another, as in bfloat16+int8",
        Quote(text));
  }
  GP_RETURN_IF_ERROR(WithContext(wire::Validate(compression), "compression " + Quote(text)));
  return compression;
}

}  // namespace gradpool
