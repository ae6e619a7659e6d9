// The parts of base/ that can be tested on one thread. The rest is in threads_test.cc.
#include <cstdint>
#include <string>
#include <vector>

#include "base/memory/buffer.h"
#include "base/text/text.h"
#include "base/threads/strand.h"
#include "tests/support/fake_runtime.h"
#include "tests/support/matchers.h"

namespace gradpool::test {
namespace {

class StrandTest : public testing::Test {
 protected:
  std::function<void()> Note(char letter) {
    return [this, letter] { order_ += letter; };
  }

  DeferredExecutor executor_;
  std::shared_ptr<Strand> strand_ = std::make_shared<Strand>(executor_);
  std::string order_;
};

TEST_F(StrandTest, RunsCheapTasksInTheCallerAndOnlyWhenDrained) {
  strand_->Queue(Note('a'), kCheapWorkBytes);
  EXPECT_EQ(order_, "");
  strand_->Run(Note('b'));
  EXPECT_EQ(order_, "ab");
  EXPECT_TRUE(executor_.is_idle());
}

TEST_F(StrandTest, HandsACostlyTaskAndAllBehindItToTheExecutor) {
  strand_->Queue(Note('a'));
  strand_->Run(Note('b'), kCheapWorkBytes + 1);
  strand_->Run(Note('c'));
  EXPECT_EQ(order_, "a");
  strand_.reset();
  executor_.RunAll();
  EXPECT_EQ(order_, "abc");
}

TEST_F(StrandTest, DoesNotRunATaskInsideAnother) {
  strand_->Run([&] {
    strand_->Run(Note('b'));
    order_ += 'a';
  });
  EXPECT_EQ(order_, "ab");
}

TEST_F(StrandTest, LetsAPassingThreadGoThoughTasksKeepComing) {
  constexpr size_t kTasks = 1000;
  for (size_t i = 0; i < kTasks; ++i) strand_->Queue(Note('a'));
  strand_->Drain();
  EXPECT_LT(order_.size(), kTasks);
  executor_.RunAll();
  EXPECT_EQ(order_.size(), kTasks);
}

TEST_F(StrandTest, IsDrainedByTheOutermostLockOnceThatIsReleased) {
  Mutex outer;
  Mutex inner;
  {
    StrandLock outer_lock(outer, *strand_);
    {
      StrandLock inner_lock(inner, *strand_);
      strand_->Queue([&] {
        MutexLock again(outer);
        order_ += 'a';
      });
    }
    EXPECT_EQ(order_, "");
  }
  EXPECT_EQ(order_, "a");
}

TEST(Alarm, RingsOnceAtTheEarliestTimeAskedFor) {
  FakeClock clock;
  Alarm alarm(clock);
  const absl::Time start = clock.Now();
  std::vector<absl::Duration> rings;
  alarm.OnRing([&] { rings.push_back(clock.Now() - start); });
  for (const int seconds : {5, 2, 9}) alarm.NoLaterThan(start + absl::Seconds(seconds));
  clock.Advance(absl::Minutes(1));
  EXPECT_EQ(rings, std::vector{absl::Seconds(2)});
}

TEST(Alarm, LeavesNoTimerWhenClearedOrDestroyed) {
  FakeClock clock;
  {
    Alarm alarm(clock);
    alarm.NoLaterThan(absl::InfiniteFuture());
    EXPECT_EQ(clock.num_timers(), 0);
    alarm.NoLaterThan(clock.Now());
    alarm.Clear();
    EXPECT_EQ(clock.num_timers(), 0);
    alarm.NoLaterThan(clock.Now() + absl::Hours(1));
    EXPECT_EQ(clock.num_timers(), 1);
  }
  EXPECT_EQ(clock.num_timers(), 0);
}

TEST(BufferPool, AlignsBuffersOfAnySize) {
  for (const size_t bytes : {1, 63, 65535, 65536, 65537, 3 << 20}) {
    const auto buffer = AllocateBuffer(bytes);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.get()) % kBufferAlignment, 0) << bytes;
    std::fill_n(buffer.get(), bytes, std::byte{1});
  }
}

TEST(BufferPool, ReusesAFreedBufferForNearlyTheSameSizeButNeverALiveOne) {
  constexpr size_t kBytes = 1 << 20;
  constexpr std::byte kMark{42};  // A new mapping would be zero, even at the same address.
  auto first = AllocateBuffer(kBytes);
  *first = kMark;
  const auto second = AllocateBuffer(kBytes);
  EXPECT_NE(second, first);
  first.reset();
  EXPECT_EQ(*AllocateBuffer(kBytes - 100), kMark);
}

TEST(BufferPool, ThrowsForWhatTheSystemCannotGiveAndCarriesOn) {
  EXPECT_THROW(AllocateBuffer(size_t{1} << 60), std::bad_alloc);
  EXPECT_NE(AllocateBuffer(1 << 20), nullptr);
}

TEST(Text, QuoteMakesAnyBytesSafeToPrint) {
  const std::pair<std::string, std::string> cases[] = {
      {"", R"("")"},
      {"größe", R"("größe")"},
      {R"(a"b\)", R"("a\"b\\")"},
      {std::string("\n\x1b[2J\0", 6), R"("\x0a\x1b[2J\x00")"},
      {"\xc2\x9b", R"("\xc2\x9b")"},  // A control character in two bytes.
      {"a\u2028\u200b", R"("a\u2028\u200b")"},
      {"a\xff", R"("a\xff")"},
      {std::string(200, 'x'), '"' + std::string(96, 'x') + "...\""},
  };
  for (const auto& [text, quoted] : cases) EXPECT_EQ(Quote(text), quoted);
}

TEST(Text, QuoteListNamesTheFirstFew) {
  EXPECT_EQ(QuoteList({}), "none");
  EXPECT_EQ(QuoteList({"a", "b"}), R"("a", "b")");
  EXPECT_EQ(QuoteList({"1", "2", "3", "4", "5", "6", "7", "8"}),
            R"("1", "2", "3", "4", "5", "6" and 2 more)");
}

TEST(Text, IsUtf8RefusesCutOverlongAndSurrogateSequences) {
  for (const char* good : {"", "a", "é", "€", "\xf4\x8f\xbf\xbf"})
    EXPECT_TRUE(IsUtf8(good)) << good;
  for (const char* bad : {"\x80", "\xe2\x82", "\xc0\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    EXPECT_FALSE(IsUtf8(bad)) << Quote(bad);
  }
}

TEST(Text, ShortenCutsBetweenCharacters) {
  EXPECT_EQ(Shorten("a€", 4), "a€");
  EXPECT_EQ(Shorten("a€", 3), "a...");
}

TEST(Text, FormatsSizesAndDurationsInTheirNaturalUnit) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16 EiB");
  EXPECT_EQ(FormatSeconds(absl::Milliseconds(250)), "250 ms");
  EXPECT_EQ(FormatSeconds(absl::Microseconds(999'900)), "1 s");
  EXPECT_EQ(FormatSeconds(absl::Milliseconds(38'200)), "38 s");
}

TEST(Text, ParsesSizes) {
  const std::pair<const char*, uint64_t> cases[] = {
      {"0", 0}, {"512MiB", 512 << 20}, {"1.5 GB", 1'500'000'000}, {"8g", uint64_t{8} << 30}};
  for (const auto& [text, bytes] : cases) EXPECT_EQ(Must(ParseBytes(text)), bytes) << text;
  for (const char* bad : {"", "MiB", "-1", "1.2.3", "1e3", "4 parsecs", "9000000p"}) {
    EXPECT_TRUE(Fails(ParseBytes(bad), absl::StatusCode::kInvalidArgument, {Quote(bad)}));
  }
}

TEST(Text, ParsesDurations) {
  const std::pair<const char*, double> cases[] = {
      {"90s", 90},    {"1h30m", 5400},          {"0.5", 0.5},
      {"5 Min", 300}, {"1 day 2 hours", 93600}, {"250ms", 0.25}};
  for (const auto& [text, seconds] : cases) {
    EXPECT_EQ(Must(ParseDuration(text)), absl::Seconds(seconds)) << text;
  }
  for (const char* bad : {"", "-5s", "1m30", "soon", "5 months", "m", "1.2.3s"}) {
    EXPECT_TRUE(Fails(ParseDuration(bad), absl::StatusCode::kInvalidArgument, {Quote(bad)}));
  }
}

}  // namespace
}  // namespace gradpool::test
