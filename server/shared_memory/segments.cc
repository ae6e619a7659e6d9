#include "server/shared_memory/segments.h"

#include <openssl/crypto.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <utility>
#include <vector>

#include "base/random.h"
#include "base/status.h"
#include "base/system/machine.h"
#include "gradpool/v1/service.pb.h"
#include "server/shared_memory/shortcut_end.h"
#include "wire/shared_memory/segment_socket.h"

namespace gradpool::server {
namespace {

constexpr size_t kMostStrangers = 256;
constexpr size_t kMostSegmentsOfClient = 256;
// A quarter of the mappings that Linux allows a process by default.
constexpr size_t kMostSegments = 16384;
// More than a socket holds, so all is read that came before, and yet no client is read for ever.
constexpr int kMostMessagesAtOnce = 1024;

bool Listen(const Descriptor& events, const Descriptor& socket, uint32_t how) {
  epoll_event event = {.events = how, .data = {.fd = socket.number()}};
  return epoll_ctl(events.number(), EPOLL_CTL_ADD, socket.number(), &event) == 0;
}

}  // namespace

Segments::Segments(Poller& poller)
    : poller_(poller),
      name_("gradpool-" + RandomWord()),
      password_(RandomWord()),
      countersign_(RandomWord()) {}

absl::StatusOr<std::unique_ptr<Segments>> Segments::Start(Poller& poller) {
  std::unique_ptr<Segments> segments(new Segments(poller));
  GP_ASSIGN_OR_RETURN(segments->listener_, wire::ListenOnHost(segments->name_));
  segments->events_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  segments->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  // Edge-triggered, or a client that cannot be accepted for lack of descriptors would spin it.
  if (!segments->stop_.is_open() ||
      !Listen(segments->events_, segments->listener_, EPOLLIN | EPOLLET)) {
    return absl::UnavailableError(std::strerror(errno));
  }
  segments->watcher_ = std::thread(&Segments::Watch, segments.get());
  return segments;
}

Segments::~Segments() {
  if (!watcher_.joinable()) return;
  eventfd_write(stop_.number(), 1);
  watcher_.join();
  MutexLock lock(reading_);
  for (const auto& [socket, client] : clients_) wire::HangUp(client.socket);
  wire::HangUp(listener_);
}

void Segments::Offer(v1::SharedMemoryOffer& offer) const {
  offer.set_socket_name(name_);
  offer.set_password(password_);
  offer.set_countersign(countersign_);
}

std::shared_ptr<const wire::Segment> Segments::Find(uint64_t id) {
  if (auto segment = Known(id)) return segment;
  ReadSockets();
  return Known(id);
}

std::unique_ptr<ShortcutEnd> Segments::TakeShortcut(uint64_t id) {
  ReadSockets();
  MutexLock lock(reading_);
  for (const int socket : strangers_) {
    if (clients_.at(socket).shortcut == id)
      return std::make_unique<ShortcutEnd>(Forget(socket), poller_);
  }
  return nullptr;
}

std::shared_ptr<const wire::Segment> Segments::Known(uint64_t id) {
  MutexLock lock(mu_);
  const auto found = all_.find(id);
  return found == all_.end() ? nullptr : found->second;
}

void Segments::Watch() {
  pollfd both[] = {{stop_.number(), POLLIN}, {events_.number(), POLLIN}};
  while (poll(both, 2, -1) < 0 || both[0].revents == 0) ReadSockets();
}

void Segments::ReadSockets() {
  decltype(detached_) detached;
  MutexLock lock(reading_);
  std::vector<epoll_event> ready(clients_.size() + 1);
  const int count = epoll_wait(events_.number(), ready.data(), static_cast<int>(ready.size()), 0);
  bool has_newcomers = false;
  for (int i = 0; i < count; ++i) {
    const int socket = ready[i].data.fd;
    if (socket == listener_.number()) {
      has_newcomers = true;
    } else if (!ReadFrom(clients_.at(socket))) {
      Drop(socket);
    }
  }
  if (has_newcomers) AcceptClients();
  detached.swap(detached_);
}

void Segments::AcceptClients() {
  for (int accepted = 0; accepted <= SOMAXCONN; ++accepted) {
    Descriptor socket(accept4(listener_.number(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.is_open()) return;
    const int number = socket.number();
    if (!HasDescriptorsToSpare(number) || !Listen(events_, socket, EPOLLIN)) continue;
    strangers_.push_back(number);
    clients_[number].socket = std::move(socket);
    if (!ReadFrom(clients_[number])) Drop(number);
    if (strangers_.size() > kMostStrangers) Drop(strangers_.front());
  }
}

bool Segments::Admit(Client& client, std::string_view greeting) {
  if (client.shortcut != 0 || greeting.size() < password_.size() ||
      CRYPTO_memcmp(greeting.data(), password_.data(), password_.size()) != 0) {
    return false;
  }
  greeting.remove_prefix(password_.size());
  if (greeting.size() == sizeof client.shortcut) {
    std::memcpy(&client.shortcut, greeting.data(), greeting.size());
    return true;
  }
  client.is_admitted = true;
  wire::AllowFiles(client.socket);
  std::erase(strangers_, client.socket.number());
  return greeting.empty() && wire::SendMessage(client.socket, countersign_);
}

bool Segments::ReadFrom(Client& client) {
  for (int read = 0; read < kMostMessagesAtOnce; ++read) {
    const auto message = wire::ReceiveMessage(client.socket, /*takes_file=*/client.is_admitted);
    if (!message) break;
    const std::string& bytes = message->bytes;
    if (!client.is_admitted) {
      if (!Admit(client, bytes)) return false;
      continue;
    }
    uint64_t id = 0;
    if (bytes.size() != sizeof id) return false;
    std::memcpy(&id, bytes.data(), sizeof id);
    if (message->file.is_open()) {
      Attach(client, id, message->file);
    } else if (client.ids.erase(id) > 0) {
      Detach(id);
    }
  }
  return true;
}

// One that is refused stays unknown, which its client hears when it names it in a call.
void Segments::Attach(Client& client, uint64_t id, const Descriptor& file) {
  if (client.ids.size() >= kMostSegmentsOfClient) return;
  std::shared_ptr<const wire::Segment> segment = wire::Segment::Accept(file);
  MutexLock lock(mu_);
  if (segment && all_.size() < kMostSegments && all_.try_emplace(id, std::move(segment)).second)
    client.ids.insert(id);
}

void Segments::Detach(uint64_t id) {
  MutexLock lock(mu_);
  detached_.push_back(std::move(all_.extract(id).mapped()));
}

void Segments::Drop(int socket) { wire::HangUp(Forget(socket)); }

Descriptor Segments::Forget(int socket) {
  // Closing is not enough while a forked child has a copy of the descriptor.
  epoll_ctl(events_.number(), EPOLL_CTL_DEL, socket, nullptr);
  std::erase(strangers_, socket);
  for (const uint64_t id : clients_.at(socket).ids) Detach(id);
  return std::move(clients_.extract(socket).mapped().socket);
}

}  // namespace gradpool::server
