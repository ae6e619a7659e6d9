// Tokens and certificates that last as long as a test.
#pragma once

#include <stdexcept>
#include <string>

#include "absl/strings/str_format.h"
#include "tests/cli/command.h"
#include "tests/support/local_server.h"

namespace gradpool::test {

inline constexpr char kToken[] = "full-5f1c0b7e";
inline constexpr char kReadToken[] = "read-9a42d3c6";

// A folder with the files "token" and "read-token", the authority "ca", and "server", a certificate
// of that authority's for 127.0.0.1.
class Keys {
 public:
  Keys() {
    Write("token", kToken);
    Write("read-token", kReadToken);
    MakeAuthority("ca");
    Issue("server");
  }

  std::string operator/(const std::string& name) const { return folder_ / name; }

  void Write(const std::string& name, const std::string& text) const { folder_.Write(name, text); }

  // These write NAME.crt and NAME.key.
  void MakeAuthority(const std::string& name) const { Make(name, ""); }
  void Issue(const std::string& name, const std::string& authority = "ca",
             const std::string& host = "IP:127.0.0.1") const {
    Make(name, absl::StrFormat("-CA %s.crt -CAkey %s.key -addext subjectAltName=%s "
                               "-addext basicConstraints=CA:FALSE",
                               authority, authority, host));
  }

  void OpenSsl(const std::string& arguments) const {
    const Outcome outcome =
        RunToEnd({"/bin/sh", "-c", R"(cd "$0" && openssl )" + arguments, folder_.path()});
    if (outcome.status != 0) throw std::runtime_error(outcome.text);
  }

  // With TLS and both tokens.
  ServerOptions ForServer(const std::string& name = "server") const {
    return {.tls_cert = folder_ / (name + ".crt"),
            .tls_key = folder_ / (name + ".key"),
            .tls_ca = folder_ / "ca.crt",
            .token_file = folder_ / "token",
            .read_token_file = folder_ / "read-token"};
  }

  // With TLS, and the certificate `name` if there is one.
  ClientOptions ForClient(const std::string& token = kToken, const std::string& name = "") const {
    return {.timeout = kPatience,
            .token = token,
            .ca_file = folder_ / "ca.crt",
            .cert_file = name.empty() ? "" : folder_ / (name + ".crt"),
            .key_file = name.empty() ? "" : folder_ / (name + ".key")};
  }

 private:
  void Make(const std::string& name, const std::string& more) const {
    OpenSsl(absl::StrFormat(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=%s "
        "-keyout %s.key -out %s.crt %s",
        name, name, name, more));
  }

  Scratch folder_;
};

}  // namespace gradpool::test
