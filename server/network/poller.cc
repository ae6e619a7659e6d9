#include "server/network/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <cstring>
#include <utility>

namespace gradpool {

absl::StatusOr<std::unique_ptr<Poller>> Poller::Start(int threads) {
  std::unique_ptr<Poller> poller(new Poller);
  poller->events_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  poller->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  epoll_event event = {.events = EPOLLIN, .data = {.fd = poller->stop_.number()}};
  if (epoll_ctl(poller->events_.number(), EPOLL_CTL_ADD, event.data.fd, &event) != 0)
    return absl::UnavailableError(std::strerror(errno));
  for (int i = 0; i < threads; ++i) poller->threads_.emplace_back(&Poller::Work, poller.get());
  return poller;
}

Poller::~Poller() {
  eventfd_write(stop_.number(), 1);
  for (std::thread& thread : threads_) thread.join();
}

bool Poller::WhenReady(const Descriptor& socket, short events, std::function<void()> task) {
  int operation = EPOLL_CTL_MOD;
  {
    MutexLock lock(mu_);
    if (tasks_.insert_or_assign(socket.number(), std::move(task)).second) operation = EPOLL_CTL_ADD;
  }
  epoll_event event = {.events = static_cast<uint32_t>(events) | EPOLLONESHOT,
                       .data = {.fd = socket.number()}};
  return epoll_ctl(events_.number(), operation, socket.number(), &event) == 0;
}

void Poller::Forget(const Descriptor& socket) {
  // Closing is not enough while a forked child has a copy of the descriptor.
  epoll_ctl(events_.number(), EPOLL_CTL_DEL, socket.number(), nullptr);
  decltype(tasks_)::node_type forgotten;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  forgotten = tasks_.extract(socket.number());
}

void Poller::Work() {
  while (true) {
    epoll_event event = {};
    if (epoll_wait(events_.number(), &event, 1, -1) != 1) continue;
    const int socket = event.data.fd;
    if (socket == stop_.number()) return;
    std::function<void()> task;
    {
      MutexLock lock(mu_);
      if (const auto found = tasks_.find(socket); found != tasks_.end()) task.swap(found->second);
    }
    if (task) task();
  }
}

}  // namespace gradpool
