// base/ on real threads. ThreadSanitizer runs these too.
#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <numeric>
#include <vector>

#include "base/memory/memory_budget.h"
#include "base/threads/strand.h"
#include "base/threads/system_clock.h"
#include "base/threads/thread_pool.h"
#include "tests/support/threads.h"

namespace gradpool::test {
namespace {

TEST(ThreadPool, RunsEveryTaskBeforeItEndsEvenThoseThatTasksPost) {
  std::atomic<int> runs = 0;
  {
    ThreadPool pool(3);
    for (int i = 0; i < 500; ++i) pool.Post([&] { pool.Post([&] { ++runs; }); });
  }
  EXPECT_EQ(runs, 500);
}

TEST(ThreadPool, ParallelForVisitsEachIndexOnce) {
  ThreadPool pool(3);
  for (const size_t count : {0, 1, 7, 8, 1000}) {
    std::vector<int> visits(count);
    pool.ParallelFor(count, 7, [&](size_t begin, size_t end) {
      EXPECT_LE(end - begin, 7);
      for (size_t i = begin; i < end; ++i) ++visits[i];
    });
    EXPECT_EQ(visits, std::vector<int>(count, 1));
  }
}

TEST(ThreadPool, ParallelForFinishesWhileEveryThreadIsBusy) {
  std::latch finished(1);
  ThreadPool pool(2);
  for (int i = 0; i < 2; ++i) pool.Post([&] { finished.wait(); });
  size_t visited = 0;
  pool.ParallelFor(100, 1, [&](size_t begin, size_t end) { visited += end - begin; });
  finished.count_down();
  EXPECT_EQ(visited, 100);
}

TEST(SystemClock, RunsTimersInOrderNeverEarlyAndNotOnceCancelled) {
  std::vector<int> order;
  Promise<bool> done;
  std::latch all_set(1);
  SystemClock clock;
  const absl::Time start = clock.Now();
  clock.At(start + absl::Hours(1), [&] { order.push_back(-1); });
  clock.At(start, [&] { all_set.wait(); });
  for (const int delay : {3, 1, 2, 4}) {
    const absl::Time when = start + absl::Milliseconds(delay);
    const Clock::TimerId timer = clock.At(when, [&, delay, when] {
      EXPECT_GE(clock.Now(), when);
      order.push_back(delay);
    });
    if (delay == 2) clock.Cancel(timer);
  }
  clock.At(start + absl::Milliseconds(5), [set = done.Setter()] { set(true); });
  all_set.count_down();
  done.Get();
  clock.Stop();
  EXPECT_EQ(order, (std::vector{1, 3, 4}));
}

TEST(SystemClock, WakesForATimerEarlierThanTheOneItSleepsFor) {
  SystemClock clock;
  clock.At(clock.Now() + absl::Hours(1), [] {});
  for (int i = 0; i < 100; ++i) {
    Promise<bool> rang;
    clock.At(clock.Now() + absl::Microseconds(i), [set = rang.Setter()] { set(true); });
    EXPECT_TRUE(rang.Get());
  }
}

TEST(StrandOnThreads, RunsTasksOneAtATimeInTheOrderOfTheirDecisions) {
  constexpr int kThreads = 4;
  constexpr int kEach = 2000;
  std::vector<int> ran;
  {
    ThreadPool pool(2);
    const auto strand = std::make_shared<Strand>(pool);
    Mutex mu;
    int decisions = 0;
    OnThreads(kThreads, [&](int) {
      for (int i = 0; i < kEach; ++i) {
        StrandLock lock(mu, *strand);
        strand->Queue([&ran, number = decisions++] { ran.push_back(number); },
                      i % 100 == 0 ? SIZE_MAX : 0);
      }
    });
  }
  std::vector<int> expected(kThreads * kEach);
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_EQ(ran, expected);
}

TEST(BudgetOnThreads, NeverGrantsMoreThanTheLimitAndLosesNothing) {
  const auto budget = std::make_shared<MemoryBudget>(100);
  OnThreads(4, [&](int thread) {
    for (int i = 0; i < 500; ++i) {
      Promise<absl::StatusOr<Charge>> granted;
      const auto ticket = budget->Reserve(30 + 10 * thread, granted.Setter());
      if (i % 3 == 0 && budget->Cancel(ticket)) continue;
      const auto charge = granted.Get();
      EXPECT_TRUE(charge.ok());
      EXPECT_LE(budget->usage().in_flight, 100);
    }
  });
  EXPECT_EQ(budget->usage().in_flight, 0);
  EXPECT_EQ(budget->usage().waiting, 0);
}

}  // namespace
}  // namespace gradpool::test
