#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradpool::wire {

inline constexpr int kDefaultPort = 7411;

struct Address {
  std::string host;  // With no brackets.
  int port = kDefaultPort;

  // Reads "host:7411", "host", "[::1]:7411" or "::1". An empty host, as in ":7411", is loopback.
  static absl::StatusOr<Address> Parse(std::string_view text, int default_port = kDefaultPort);

  std::string ToString() const;
  // Judged by the text alone: of names, only "localhost" is.
  bool IsLoopback() const;
};

}  // namespace gradpool::wire
