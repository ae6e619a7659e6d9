// How tensors travel between a client and its server.
#pragma once

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "gradpool/dtype.h"

namespace gradpool {

enum class Transport {
  kAuto,          // Shared memory with a server on this host, and otherwise as kNetwork.
  kGrpc,          // gRPC alone.
  kSharedMemory,  // As kAuto, but Connect fails if there is no shared memory to be had.
  kNetwork,  // gRPC, and for large payloads plain TCP connections beside it, if those get through.
};

// "auto", "grpc", "shm" or "network".
const char* TransportName(Transport transport);
absl::StatusOr<Transport> ParseTransport(std::string_view name);

// Fewer bytes for a slow link, at some loss. It concerns a model's float32 variables and tables,
// but not its buffers. The server's weights stay float32, and Pull and StateDict stay exact.
struct Compression {
  enum class Gradients {
    kWhole,
    kInt8,  // A byte an element, and a scale for each block of them.
    kTopK,  // Only the elements of greatest magnitude.
    kInt4,  // Half a byte, and a scale for each 32. With local steps, in both directions.
  };

  // kBFloat16 or kFloat16: for gradients, for the variables that Step returns, and for the rows of
  // a Lookup that may create them. A tensor that would overflow float16 travels as it is.
  std::optional<DType> round_to;
  // For dense gradients, in place of rounding. What is left out of one push is added to the next.
  Gradients gradients = Gradients::kWhole;
  double top_k_share = 0.1;  // Of each gradient's elements.
};

// "none", "bfloat16", "float16", "int8", "int4", "top-k" or "top-k:0.01", or two such as
// "bfloat16+int8".
absl::StatusOr<Compression> ParseCompression(std::string_view text);

}  // namespace gradpool
