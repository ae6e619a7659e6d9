// Certificates and keys, as OpenSSL judges them.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

struct ssl_ctx_st;

namespace gradpool::wire {

// The text of PEM files. Any may be empty.
struct Pems {
  bool operator==(const Pems&) const = default;

  std::string cert;  // This end's own, followed by its chain.
  std::string key;
  std::string ca;         // Has signed the certificates of servers.
  std::string client_ca;  // Has signed the certificates of clients.
};

using TlsContext = std::shared_ptr<ssl_ctx_st>;

// A client that shows `cert`, if there is one, and trusts `ca`. An error says why they are of no
// use, and quotes none of them.
absl::StatusOr<TlsContext> LoadPems(const Pems& pems);

}  // namespace gradpool::wire
