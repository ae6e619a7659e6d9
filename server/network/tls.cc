#include "server/network/tls.h"

#include <fcntl.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/status.h"
#include "base/threads/mutex.h"

namespace gradpool::server {
namespace {

constexpr unsigned kLookEverySeconds = 1;

// gRPC may go on reading a file for a while after its server has gone. So the descriptor is kept
// for the next such file, and cannot come to be some other file of the program's.
struct SpareDescriptors {
  static SpareDescriptors& Get() {
    static auto* const spare = new SpareDescriptors;
    return *spare;
  }

  Mutex mu;
  std::vector<int> all ABSL_GUARDED_BY(mu);
};

}  // namespace

class ServerTls::MemoryFile {
 public:
  ~MemoryFile() {
    if (!exists()) return;
    SpareDescriptors& spare = SpareDescriptors::Get();
    MutexLock lock(spare.mu);
    spare.all.push_back(descriptor_);
  }

  bool exists() const { return descriptor_ >= 0; }
  std::string path() const {
    return exists() ? "/proc/self/fd/" + std::to_string(descriptor_) : "";
  }

  absl::Status Replace(const std::string& text) {
    if (text == text_) return absl::OkStatus();
    const int next = memfd_create("gradpool-tls", MFD_CLOEXEC);
    if (next < 0) return Failed();
    const absl::Cleanup close_next = [next] { close(next); };
    // gRPC tells by the time, in whole seconds, whether a file changed between two reads.
    const timespec times[] = {{++version_}, {version_}};
    if (write(next, text.data(), text.size()) != std::ssize(text) || futimens(next, times) != 0) {
      return Failed();
    }
    if (!exists()) descriptor_ = TakeDescriptor(next);
    if (dup3(next, descriptor_, O_CLOEXEC) < 0 || access(path().c_str(), R_OK) != 0)
      return Failed();
    text_ = text;
    return absl::OkStatus();
  }

 private:
  static absl::Status Failed() {
    return FailedPrecondition("cannot hand the certificates to gRPC through /proc/self/fd: %s",
                              std::strerror(errno));
  }

  static int TakeDescriptor(int any_open) {
    SpareDescriptors& spare = SpareDescriptors::Get();
    MutexLock lock(spare.mu);
    if (spare.all.empty()) return fcntl(any_open, F_DUPFD_CLOEXEC, 0);
    const int taken = spare.all.back();
    spare.all.pop_back();
    return taken;
  }

  int descriptor_ = -1;  // Constant after the first Replace.
  time_t version_ = 0;
  std::string text_;
};

ServerTls::ServerTls()
    : identity_(std::make_unique<MemoryFile>()), client_ca_(std::make_unique<MemoryFile>()) {}

ServerTls::~ServerTls() = default;

absl::Status ServerTls::Use(const wire::Pems& pems) {
  // Whoever reads PEM skips the blocks of other kinds, so one file can serve as both.
  std::string key = pems.key;
  // But a key's file may hold an older certificate too.
  constexpr std::string_view kEnd = "-----END CERTIFICATE-----";
  for (size_t at = 0; (at = key.find("-----BEGIN CERTIFICATE-----")) != std::string::npos;) {
    key.erase(at, std::min(key.find(kEnd, at), key.size()) - at + kEnd.size());
  }
  GP_RETURN_IF_ERROR(identity_->Replace(key + pems.cert));
  return client_ca_->Replace(pems.client_ca);
}

std::shared_ptr<grpc::ServerCredentials> ServerTls::NewCredentials() const {
  namespace tls = grpc::experimental;
  const auto provider = std::make_shared<tls::FileWatcherCertificateProvider>(
      identity_->path(), identity_->path(), client_ca_->path(), kLookEverySeconds);
  // The newest releases deprecate these, and the oldest have nothing else.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  tls::TlsServerCredentialsOptions options(provider);
  options.watch_identity_key_cert_pairs();
  if (client_ca_->exists()) {
    options.watch_root_certs();
    options.set_cert_request_type(GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY);
  }
#pragma GCC diagnostic pop
  return tls::TlsServerCredentials(options);
}

}  // namespace gradpool::server
