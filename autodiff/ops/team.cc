#include "autodiff/ops/team.h"

#include <algorithm>
#include <chrono>
#include <new>

namespace gradpool::autodiff {
namespace {

// Gives the first other value. It yields meanwhile, in case there are more threads than cores.
int AwaitChange(const std::atomic<int>& value, int old) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point bedtime = Clock::now() + std::chrono::microseconds(500);
  while (true) {
    if (const int now = value; now != old) return now;
    if (Clock::now() < bedtime) {
      std::this_thread::yield();
    } else {
      value.wait(old);
    }
  }
}

}  // namespace

class Team::Loop {
 public:
  Loop(int64_t count, int64_t grain, Body body)
      : count_(count), grain_(grain), body_(body), is_claimed_((count + grain - 1) / grain) {}

  // Goes on past its own share, so that nobody waits for a member that is late.
  void Work(int member, int members) {
    const int64_t ranges = std::ssize(is_claimed_);
    for (int64_t i = 0; i < ranges; ++i) {
      const int64_t range = (ranges * member / members + i) % ranges;
      if (is_claimed_[range].exchange(true)) continue;
      try {
        body_(range * grain_, std::min(count_, (range + 1) * grain_));
      } catch (const std::bad_alloc&) {
        is_out_of_memory_ = true;
      }
    }
  }

  bool is_out_of_memory() const { return is_out_of_memory_; }

 private:
  const int64_t count_;
  const int64_t grain_;
  const Body body_;
  std::vector<std::atomic<bool>> is_claimed_;
  std::atomic<bool> is_out_of_memory_ = false;
};

Team::Team(int threads) : size_(threads) {
  try {
    for (int member = 1; member < size_; ++member) helpers_.emplace_back(&Team::Help, this, member);
  } catch (...) {
    Stop();
    throw;
  }
}

Team::~Team() { Stop(); }

void Team::Run(int64_t count, int64_t grain, Body body) {
  Loop loop(count, grain, body);
  if (is_busy_.exchange(true)) {
    // In the same ranges, so that rounding does not depend on what other threads do.
    loop.Work(0, 1);
  } else {
    loop_ = &loop;
    ++calls_;
    calls_.notify_all();
    loop.Work(0, size_);
    // Every range is claimed now, so they are all done once the helpers have left.
    loop_ = nullptr;
    for (int inside = visitors_; inside != 0;) inside = AwaitChange(visitors_, inside);
    is_busy_ = false;
  }
  if (loop.is_out_of_memory()) throw std::bad_alloc();
}

void Team::Help(int member) {
  for (int seen = 0; !is_stopping_; seen = AwaitChange(calls_, seen)) {
    ++visitors_;
    if (Loop* loop = loop_) loop->Work(member, size_);
    if (--visitors_ == 0) visitors_.notify_one();
  }
}

void Team::Stop() {
  is_stopping_ = true;
  ++calls_;
  calls_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

}  // namespace gradpool::autodiff
