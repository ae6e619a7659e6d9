#include "wire/pipes/pipe.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "base/system/machine.h"

namespace gradpool::wire {
namespace {

// Neither HTTP/2 nor TLS begins so.
constexpr std::array kPipeMagic = {'g', 'r', 'a', 'd', 'p', 'o', 'o', 'l'};
constexpr std::byte kWelcome{'+'};

struct Opening {
  std::array<char, 8> magic;
  uint64_t ticket;
};

// The kernel takes no more than this beyond what is on the wire. A slow pipe then has little left
// to send when the others have finished.
constexpr int kMostUnsentBytes = 256 << 10;
// A router forgets a connection that is idle, as pipes are while their worker computes.
constexpr int kKeepAliveSeconds = 20;
constexpr size_t kTlsReadAheadBytes = 128 << 10;

absl::Status BrokenPipe(const char* why) {
  return Failure(absl::StatusCode::kUnavailable, "a pipe broke: %s", why);
}

void SetOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.number(), level, name, &value, sizeof value);
}

// OpenSSL's own would raise SIGPIPE in the user's process.
BIO_METHOD* QuietSocketWriter() {
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "pipe");
    BIO_meth_set_write(made, [](BIO* bio, const char* data, int size) {
      const int socket = static_cast<Pipe*>(BIO_get_data(bio))->socket().number();
      const ssize_t sent = send(socket, data, size, MSG_NOSIGNAL);
      BIO_clear_retry_flags(bio);
      if (sent < 0 && errno == EAGAIN) BIO_set_retry_write(bio);
      return static_cast<int>(sent);
    });
    BIO_meth_set_ctrl(
        made, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return made;
  }();
  return method;
}

unsigned CopyKey(SSL* tls, unsigned char* out, unsigned room) {
  const std::string& key = *static_cast<const std::string*>(SSL_get_app_data(tls));
  if (key.size() > room) return 0;
  std::ranges::copy(key, out);
  return key.size();
}

SSL_CTX* PreSharedKeyContext() {
  static SSL_CTX* const context = [] {
    SSL_CTX* made = SSL_CTX_new(TLS_method());
    SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_mode(made, SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER | SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_default_read_buffer_len(made, kTlsReadAheadBytes);
    SSL_CTX_set_psk_server_callback(made, [](SSL* tls, const char*, unsigned char* key,
                                             unsigned room) { return CopyKey(tls, key, room); });
    SSL_CTX_set_psk_client_callback(made, [](SSL* tls, const char*, char* identity, unsigned,
                                             unsigned char* key, unsigned room) {
      std::ranges::copy("pipe", identity);
      return CopyKey(tls, key, room);
    });
    return made;
  }();
  return context;
}

}  // namespace

std::optional<uint64_t> TakeTicket(int socket) {
  Opening opening = {};
  const bool is_pipe = recv(socket, &opening, sizeof opening, MSG_PEEK) == sizeof opening &&
                       opening.magic == kPipeMagic &&
                       recv(socket, &opening, sizeof opening, 0) == sizeof opening;
  return is_pipe ? std::optional(opening.ticket) : std::nullopt;
}

Pipe::Pipe(Descriptor socket, Greeting greeting, std::string key)
    : socket_(std::move(socket)), key_(std::move(key)), greeting_(greeting) {
  SetOption(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(socket_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kMostUnsentBytes);
  SetOption(socket_, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(socket_, IPPROTO_TCP, TCP_KEEPIDLE, kKeepAliveSeconds);
}

Pipe::~Pipe() {
  SSL_free(tls_);
  // Closing is not enough while a forked child has a copy of the descriptor.
  shutdown(socket_.number(), SHUT_RDWR);
}

absl::StatusOr<std::unique_ptr<Pipe>> Pipe::Connect(const Address& numeric, uint64_t ticket,
                                                    std::string key) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(numeric.port);
  if (const int failure = getaddrinfo(numeric.host.c_str(), port.c_str(), &hints, &found))
    return BrokenPipe(gai_strerror(failure));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> target(found, freeaddrinfo);
  Descriptor socket(::socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket.is_open() || !HasDescriptorsToSpare(socket.number()))
    return BrokenPipe("no socket can be spared");
  if (connect(socket.number(), target->ai_addr, target->ai_addrlen) != 0 && errno != EINPROGRESS)
    return BrokenPipe(std::strerror(errno));
  std::unique_ptr<Pipe> pipe(new Pipe(std::move(socket), Greeting::kSendTicket, std::move(key)));
  pipe->ticket_ = ticket;
  return pipe;
}

std::unique_ptr<Pipe> Pipe::Accept(Descriptor socket, std::string key) {
  return std::unique_ptr<Pipe>(new Pipe(std::move(socket), Greeting::kSendWelcome, std::move(key)));
}

absl::Status Pipe::StartTls() {
  tls_ = SSL_new(PreSharedKeyContext());
  BIO* const writer = tls_ != nullptr ? BIO_new(QuietSocketWriter()) : nullptr;
  if (writer == nullptr) return BrokenPipe("TLS could not be set up");
  BIO_set_data(writer, this);
  BIO_set_init(writer, 1);
  SSL_set_bio(tls_, BIO_new_socket(socket_.number(), BIO_NOCLOSE), writer);
  SSL_set_app_data(tls_, &key_);
  if (greeting_ == Greeting::kSendWelcome) {
    SSL_set_accept_state(tls_);
  } else {
    SSL_set_connect_state(tls_);
    // It trusts no certificate and the server has none, so only the key can complete a handshake.
    SSL_set_verify(tls_, SSL_VERIFY_PEER, nullptr);
  }
  return absl::OkStatus();
}

absl::Status Pipe::Greet() {
  if (greeting_ == Greeting::kSendTicket) {
    Opening opening = {kPipeMagic, ticket_};
    iovec whole = {&opening, sizeof opening};
    GP_ASSIGN_OR_RETURN(const size_t sent, Write({&whole, 1}));
    if (sent == 0) return absl::OkStatus();
    greeting_ = Greeting::kAwaitWelcome;
  }
  if (!key_.empty() && tls_ == nullptr) GP_RETURN_IF_ERROR(StartTls());
  // Under TLS, the first read or write does the handshake.
  std::byte word = kWelcome;
  iovec whole = {&word, 1};
  GP_ASSIGN_OR_RETURN(const size_t moved,
                      greeting_ == Greeting::kSendWelcome ? Write({&whole, 1}) : Read({&word, 1}));
  if (word != kWelcome) return BrokenPipe("something other than a daemon answered");
  if (moved > 0) greeting_ = Greeting::kOver;
  return absl::OkStatus();
}

absl::StatusOr<size_t> Pipe::Read(std::span<std::byte> into) {
  if (tls_ == nullptr) return Outcome(recv(socket_.number(), into.data(), into.size(), 0), POLLIN);
  ERR_clear_error();
  return OutcomeOfTls(SSL_read(tls_, into.data(), static_cast<int>(into.size())));
}

absl::StatusOr<size_t> Pipe::Write(std::span<iovec> from) {
  const msghdr message = {.msg_iov = from.data(), .msg_iovlen = from.size()};
  if (tls_ == nullptr) return Outcome(sendmsg(socket_.number(), &message, MSG_NOSIGNAL), POLLOUT);
  ERR_clear_error();
  return OutcomeOfTls(SSL_write(tls_, from[0].iov_base, static_cast<int>(from[0].iov_len)));
}

absl::StatusOr<size_t> Pipe::Outcome(ssize_t result, short awaited) {
  awaited_ = awaited;
  if (result > 0) return result;
  if (result < 0 && errno == EAGAIN) return 0;
  return BrokenPipe(result == 0 ? "the other end closed it" : std::strerror(errno));
}

absl::StatusOr<size_t> Pipe::OutcomeOfTls(int result) {
  if (result > 0) return result;
  const int error = SSL_get_error(tls_, result);
  awaited_ = error == SSL_ERROR_WANT_WRITE ? POLLOUT : POLLIN;
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();  // gRPC's TLS shares this thread's list of errors.
  return BrokenPipe(reason != nullptr ? reason : "the other end closed it");
}

}  // namespace gradpool::wire
