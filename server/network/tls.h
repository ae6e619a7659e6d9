// All use of gRPC's experimental TLS interface.
#pragma once

#include <memory>

#include "absl/status/status.h"
#include "wire/security/pem.h"

namespace grpc {
class ServerCredentials;
}

namespace gradpool::server {

// The certificate that a listener shows and the clients that it trusts, which may change.
//
// gRPC can take new ones only from files that it watches, and refuses every connection while a
// certificate there does not match its key. So it watches copies in memory, which have been checked
// and are replaced in one step. NewCredentials may overlap with Use.
class ServerTls {
 public:
  ServerTls();
  ~ServerTls();

  // They are valid, and either always have a client CA or never. New connections see them within a
  // second.
  absl::Status Use(const wire::Pems& pems);

  // After the first Use. A client may show no certificate, but one that it shows is verified.
  std::shared_ptr<grpc::ServerCredentials> NewCredentials() const;

 private:
  class MemoryFile;

  const std::unique_ptr<MemoryFile> identity_;
  const std::unique_ptr<MemoryFile> client_ca_;
};

}  // namespace gradpool::server
