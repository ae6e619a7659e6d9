#include "wire/network/probe.h"

#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"

namespace gradpool::wire {
namespace {

constexpr absl::Duration kLongestProbe = absl::Seconds(5);
constexpr int kTickMilliseconds = 20;

// How an HTTP/2 client opens: with these words and an empty SETTINGS frame. A server answers with
// a SETTINGS frame.
constexpr char kGreeting[] = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0";
constexpr int kGreetingBytes = sizeof kGreeting - 1;
constexpr unsigned char kProtocols[] = {2, 'h', '2'};
using FrameHeader = std::array<char, 9>;

bool IsSettings(const FrameHeader& header) { return header[0] == 0 && header[3] == 4; }

template <typename... Args>
absl::Status Cause(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return Failure(absl::StatusCode::kUnauthenticated, format, args...);
}

std::vector<std::string> NamesIn(const X509& certificate) {
  std::vector<std::string> found;
  auto* names = static_cast<GENERAL_NAMES*>(
      X509_get_ext_d2i(&certificate, NID_subject_alt_name, nullptr, nullptr));
  STACK_OF(CONF_VALUE)* values = i2v_GENERAL_NAMES(nullptr, names, nullptr);
  for (int i = 0; i < sk_CONF_VALUE_num(values); ++i) {
    if (const char* name = sk_CONF_VALUE_value(values, i)->value) found.emplace_back(name);
  }
  sk_CONF_VALUE_pop_free(values, X509V3_conf_free);
  GENERAL_NAMES_free(names);
  return found;
}

class Probe {
 public:
  Probe(const Address& address, const std::atomic<bool>& cancelled)
      : address_(address), cancelled_(cancelled), targets_(Resolve()) {}

  absl::Status Run(bool uses_tls, const Pems& pems) {
    const Handshake first = TryTls(pems);
    if (first.certificate == nullptr) {
      if (!uses_tls || !AnswersInPlainText()) return absl::OkStatus();
      return Cause(
          "it does not use TLS, but this end does; give it --tls-cert and --tls-key, or connect "
          "with no CA file");
    }
    if (!uses_tls) {
      return Cause(
          "it uses TLS, but this end does not; give the certificate that has signed its own as "
          "the CA file (GRADPOOL_CA_FILE)");
    }
    GP_RETURN_IF_ERROR(CheckCertificate(first));
    if (first.was_greeted || pems.cert.empty()) return absl::OkStatus();
    // A server hangs up on a certificate with no word, as one that is stopping does on anybody.
    if (!TryTls({.ca = pems.ca}).was_greeted) return absl::OkStatus();
    const Handshake again = TryTls(pems);
    if (again.certificate == nullptr || again.was_greeted || IsOver()) return absl::OkStatus();
    return Cause(
        "it refuses this end's certificate, which must be signed by its --tls-client-ca, be in "
        "date, and allow client authentication");
  }

 private:
  struct Handshake {
    std::shared_ptr<X509> certificate;  // Null if the server showed none.
    long verdict = X509_V_OK;
    bool was_greeted = false;
  };

  bool IsOver() const { return cancelled_ || MonotonicNow() >= deadline_; }

  std::shared_ptr<addrinfo> Resolve() const {
    // A lookup cannot be cancelled, so it is left to end by itself.
    std::packaged_task<std::shared_ptr<addrinfo>()> lookup([address = address_] {
      const addrinfo hints = {.ai_socktype = SOCK_STREAM};
      addrinfo* found = nullptr;
      const std::string port = std::to_string(address.port);
      return getaddrinfo(address.host.c_str(), port.c_str(), &hints, &found) == 0
                 ? std::shared_ptr<addrinfo>(found, freeaddrinfo)
                 : nullptr;
    });
    auto result = lookup.get_future();
    std::thread(std::move(lookup)).detach();
    while (!IsOver()) {
      const auto tick = std::chrono::milliseconds(kTickMilliseconds);
      if (result.wait_for(tick) == std::future_status::ready) return result.get();
    }
    return nullptr;
  }

  bool Await(int socket, short events) const {
    for (pollfd watched = {socket, events}; !IsOver();) {
      if (poll(&watched, 1, kTickMilliseconds) > 0) return true;
    }
    return false;
  }

  // Null if nothing listens.
  std::shared_ptr<BIO> Connect() const {
    for (const addrinfo* target = targets_.get(); target != nullptr; target = target->ai_next) {
      const int opened = socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
      if (opened < 0) continue;
      int error = connect(opened, target->ai_addr, target->ai_addrlen) == 0 ? 0 : errno;
      socklen_t size = sizeof error;
      if (error == EINPROGRESS && Await(opened, POLLOUT)) {
        getsockopt(opened, SOL_SOCKET, SO_ERROR, &error, &size);
      }
      if (error == 0) return {BIO_new_socket(opened, BIO_CLOSE), BIO_free};
      close(opened);
    }
    return nullptr;
  }

  // Repeats an operation on `stream` for as long as it only has to wait.
  template <typename Operation>
  bool Complete(BIO* stream, Operation operation) const {
    while (operation() <= 0) {
      const short events = BIO_should_write(stream) ? POLLOUT : POLLIN;
      if (!BIO_should_retry(stream) || !Await(BIO_get_fd(stream, nullptr), events)) return false;
    }
    return true;
  }

  bool IsGreeted(BIO* stream) const {
    FrameHeader header = {};
    return Complete(stream, [&] { return BIO_write(stream, kGreeting, kGreetingBytes); }) &&
           Complete(stream, [&] { return BIO_read(stream, header.data(), header.size()); }) &&
           IsSettings(header);
  }

  bool AnswersInPlainText() const {
    const auto stream = Connect();
    return stream != nullptr && IsGreeted(stream.get());
  }

  Handshake TryTls(const Pems& pems) const {
    const auto plain = Connect();
    if (plain == nullptr) return {};
    const absl::StatusOr<TlsContext> context = LoadPems(pems);
    if (!context.ok()) return {};
    if (pems.ca.empty()) SSL_CTX_set_default_verify_paths(context->get());
    // As gRPC does, so that a CA file may hold an intermediate or the server's own certificate.
    X509_STORE_set_flags(SSL_CTX_get_cert_store(context->get()), X509_V_FLAG_PARTIAL_CHAIN);
    const std::shared_ptr<BIO> stream(BIO_new_ssl(context->get(), /*client=*/1), BIO_free_all);
    if (stream == nullptr) return {};
    BIO_up_ref(plain.get());
    BIO_push(stream.get(), plain.get());
    SSL* tls = nullptr;
    BIO_get_ssl(stream.get(), &tls);
    SSL_set_alpn_protos(tls, kProtocols, sizeof kProtocols);
    SSL_set_tlsext_host_name(tls, address_.host.c_str());
    const bool was_greeted = IsGreeted(stream.get());
    ERR_clear_error();
    return {{SSL_get1_peer_certificate(tls), X509_free}, SSL_get_verify_result(tls), was_greeted};
  }

  absl::Status CheckCertificate(const Handshake& handshake) const {
    X509* certificate = handshake.certificate.get();
    const char* host = address_.host.c_str();
    if (handshake.verdict != X509_V_OK) {
      return Cause(
          "its certificate is not trusted (%s); it must be in date, and signed by the one in this "
          "end's CA file",
          X509_verify_cert_error_string(handshake.verdict));
    }
    if (X509_check_ip_asc(certificate, host, 0) == 1 ||
        X509_check_host(certificate, host, 0, 0, nullptr) == 1) {
      return absl::OkStatus();
    }
    return Cause("its certificate is not for %s; the names in it are %s", Quote(host),
                 QuoteList(NamesIn(*certificate)));
  }

  const Address address_;
  const std::atomic<bool>& cancelled_;
  const absl::Time deadline_ = MonotonicNow() + kLongestProbe;
  const std::shared_ptr<addrinfo> targets_;
};

}  // namespace

absl::Status ProbeTls(const Address& address, bool uses_tls, const Pems& pems,
                      const std::atomic<bool>& cancelled) {
  // OpenSSL's writes may raise SIGPIPE, and the program's own signals are not for this thread.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  return Probe(address, cancelled).Run(uses_tls, pems);
}

}  // namespace gradpool::wire
