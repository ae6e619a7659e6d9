#include "wire/network/name_watch.h"

#include <netdb.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <set>
#include <thread>

#include "base/threads/clock.h"
#include "base/threads/mutex.h"

namespace gradpool::wire {
namespace {

constexpr absl::Duration kLookEvery = absl::Seconds(1);

// The bytes of each address. None if the lookup fails.
std::set<std::string> AddressesOf(const std::string& host, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), nullptr, &hints, &found) != 0) return {};
  std::set<std::string> addresses;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next)
    addresses.emplace(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen);
  freeaddrinfo(found);
  return addresses;
}

}  // namespace

struct NameWatch::State {
  void Look() {
    std::set<std::string> now = AddressesOf(host, 0);
    MutexLock lock(mu);
    next_look = MonotonicNow() + kLookEvery;
    if (known && now.empty()) return;
    // Some names are answered with another few of their addresses each time.
    if (known && std::ranges::find_first_of(now, *known) == now.end()) ++moves;
    known = std::move(now);
  }

  std::string host;
  std::atomic<uint64_t> moves = 0;
  Mutex mu;
  std::optional<std::set<std::string>> known ABSL_GUARDED_BY(mu);
  absl::Time next_look ABSL_GUARDED_BY(mu) = absl::InfinitePast();
};

NameWatch::NameWatch(const std::string& host) {
  if (host == "localhost" || !AddressesOf(host, AI_NUMERICHOST).empty()) return;
  state_ = std::make_shared<State>(host);
  LookAgain();
}

void NameWatch::LookAgain() const {
  if (state_ == nullptr) return;
  MutexLock lock(state_->mu);
  if (MonotonicNow() < state_->next_look) return;
  state_->next_look = absl::InfiniteFuture();
  std::thread([state = state_] { state->Look(); }).detach();
}

uint64_t NameWatch::moves() const { return state_ == nullptr ? 0 : state_->moves.load(); }

}  // namespace gradpool::wire
