#include "server/network/auth.h"

#include <grpc/grpc_security_constants.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <array>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/log.h"
#include "server/network/tls.h"
#include "wire/security/credentials.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kReloadEvery = absl::Seconds(1);
constexpr int64_t kSecondsBetweenReports = 60;

// Digests have one length, so the time shows neither a token's length nor how much of it was right.
bool IsSameSecret(absl::string_view a, absl::string_view b) {
  const auto digest = [](absl::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> sum = {};
    GP_CHECK(SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), sum.data()));
    return sum;
  };
  return CRYPTO_memcmp(digest(a).data(), digest(b).data(), SHA256_DIGEST_LENGTH) == 0;
}

// Empty if there is none.
absl::string_view TokenOf(const grpc::ServerContext& stream) {
  const auto entry = stream.client_metadata().find(wire::kTokenKey);
  if (entry == stream.client_metadata().end()) return "";
  const absl::string_view value(entry->second.data(), entry->second.size());
  if (!absl::StartsWithIgnoreCase(value, wire::kTokenScheme)) return "";
  return value.substr(sizeof wire::kTokenScheme - 1);
}

// The handshake has verified any certificate that there is.
bool HasCertificate(const grpc::ServerContext& stream) {
  const auto peer = stream.auth_context();
  return peer != nullptr && !peer->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty();
}

absl::StatusOr<Access> Authenticate(const wire::Credentials::Secrets& secrets,
                                    const grpc::ServerContext& stream) {
  if (!secrets.pems.client_ca.empty() && !HasCertificate(stream)) {
    return absl::UnauthenticatedError(
        "a client certificate is needed, and none was shown; set GRADPOOL_CERT_FILE and "
        "GRADPOOL_KEY_FILE");
  }
  if (secrets.token.empty()) return Access::kFull;
  const absl::string_view token = TokenOf(stream);
  if (token.empty()) {
    return absl::UnauthenticatedError(
        "a token is needed, and none was sent; set GRADPOOL_TOKEN_FILE or GRADPOOL_TOKEN");
  }
  const bool is_full = IsSameSecret(token, secrets.token);
  const bool is_read = IsSameSecret(token, secrets.read_token);
  if (!is_full && !is_read) return absl::UnauthenticatedError("the token is wrong");
  return is_full ? Access::kFull : Access::kRead;
}

}  // namespace

absl::Status ReadOnly(const std::string& what) {
  return absl::PermissionDeniedError("the token is read-only, and does not allow " + what);
}

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(const ServerOptions& options) {
  GP_ASSIGN_OR_RETURN(auto credentials,
                      wire::Credentials::Open({.token_file = options.token_file,
                                               .read_token_file = options.read_token_file,
                                               .cert_file = options.tls_cert,
                                               .key_file = options.tls_key,
                                               .ca_file = options.tls_ca,
                                               .client_ca_file = options.tls_client_ca}));
  std::unique_ptr<Gate> gate(new Gate(credentials));
  if (credentials->uses_tls()) {
    gate->tls_ = std::make_unique<ServerTls>();
    GP_RETURN_IF_ERROR(gate->tls_->Use(credentials->secrets()->pems));
  }
  if (credentials->can_change()) gate->watcher_ = std::thread(&Gate::WatchFiles, gate.get());
  return gate;
}

Gate::Gate(std::shared_ptr<wire::Credentials> credentials) : credentials_(std::move(credentials)) {}

Gate::~Gate() {
  closing_.Set();
  if (watcher_.joinable()) watcher_.join();
}

std::shared_ptr<grpc::ServerCredentials> Gate::ForListening() const {
  return tls_ ? tls_->NewCredentials() : grpc::InsecureServerCredentials();
}

void Gate::WatchFiles() {
  absl::Status last;
  absl::Status reported;
  while (!closing_.WaitFor(kReloadEvery)) {
    absl::Status status = credentials_->Reload();
    if (tls_) status.Update(tls_->Use(credentials_->secrets()->pems));
    // Files that are being replaced are wrong for a moment, and that is no news.
    if (std::exchange(last, status) != status || std::exchange(reported, status) == status)
      continue;
    Log(LogLevel::kWarning,
        status.ok() ? "the credentials can be read again"
                    : std::string(status.message()) + "; what was read before stays in use");
  }
}

absl::StatusOr<Access> Gate::Admit(const grpc::ServerContext& stream, Access needed) {
  absl::StatusOr<Access> access = Authenticate(*credentials_->secrets(), stream);
  if (needed == Access::kNone) return access.value_or(Access::kNone);
  if (access.ok()) return *access >= needed ? access : ReadOnly("this method");

  const int64_t now = absl::ToUnixSeconds(MonotonicNow());
  int64_t due = next_report_;
  if (now >= due && next_report_.compare_exchange_strong(due, now + kSecondsBetweenReports)) {
    Log(LogLevel::kWarning,
        absl::StrFormat("refused a call from %s, and will report no other for a minute: %s",
                        Printable(stream.peer()), access.status().message()));
  }
  return access;
}

}  // namespace gradpool::server
