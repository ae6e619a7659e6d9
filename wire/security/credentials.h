// The tokens, certificates and keys of one client or one server.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "base/threads/mutex.h"
#include "wire/security/pem.h"

namespace gradpool::wire {

// A token travels in this metadata, after the scheme.
inline constexpr char kTokenKey[] = "authorization";
inline constexpr char kTokenScheme[] = "Bearer ";

// The one word in a file. An error never shows it.
absl::StatusOr<std::string> ReadToken(const std::string& path);

// Thread-safe.
class Credentials {
 public:
  // Any may be empty. A certificate and its key come together.
  struct Sources {
    std::string token;  // Goes before `token_file`.
    std::string token_file;
    std::string read_token_file;
    std::string cert_file;
    std::string key_file;
    std::string ca_file;
    std::string client_ca_file;
  };

  struct Secrets {
    std::string token;
    std::string read_token;
    Pems pems;
  };

  // Fails if any source is of no use. An error names the file, and shows nothing of its text.
  static absl::StatusOr<std::shared_ptr<Credentials>> Open(Sources sources);

  bool uses_tls() const { return !sources_.cert_file.empty() || !sources_.ca_file.empty(); }
  // Whether Reload has anything to do.
  bool can_change() const { return !plain_files_.empty(); }
  std::shared_ptr<const Secrets> secrets() const;

  // Reads the plain files again. What is of no use, such as a certificate whose key has yet to
  // be replaced, stays as it was, and the first such fault is returned.
  absl::Status Reload();

 private:
  explicit Credentials(Sources sources);
  absl::Status Load();

  const Sources sources_;
  const std::set<std::string> plain_files_;  // The others, such as pipes, can be read only once.
  Mutex loading_;                            // Before `mu_`.
  mutable Mutex mu_;
  std::shared_ptr<const Secrets> secrets_ ABSL_GUARDED_BY(mu_) = std::make_shared<Secrets>();
};

}  // namespace gradpool::wire
