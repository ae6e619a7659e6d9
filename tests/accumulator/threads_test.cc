// Accumulators on real threads. ThreadSanitizer runs these too.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>

#include "accumulator/hosted_accumulator.h"
#include "tests/support/threads.h"

namespace gradpool::test {
namespace {

Tensor ValuesOf(const Tensor& tensor) { return tensor; }
Tensor ValuesOf(const IndexedSlices& slices) { return slices.values; }

// Senders apply gradients of ones, each twice, while takers take, retry and cancel. Every element
// of all that is taken must add up to the number of gradients that were accepted.
template <typename Kind>
class Contest {
 public:
  Contest(int gradients_each, std::function<typename Kind::Gradient()> ones)
      : gradients_each_(gradients_each), ones_(std::move(ones)) {}

  void Run() {
    OnThreads(kSenders + kTakers, [&](int i) { i < kSenders ? Send(i + 1) : Collect(i + 1); });
    const AccumulatorInfo info = accumulator_->Info();
    EXPECT_EQ(info.accepted, accepted_);
    EXPECT_EQ(taken_, accepted_);
    EXPECT_GE(accepted_, kSenders * gradients_each_ / 2);
    EXPECT_EQ(info.global_step, takes_);
    accumulator_.reset();
    EXPECT_EQ(real_.Finish(), 0);
  }

 private:
  static constexpr int kSenders = 3;
  static constexpr int kTakers = 2;
  using Result = absl::StatusOr<typename Kind::Gradient>;

  void Send(uint64_t lane) {
    for (int i = 0; i < gradients_each_; ++i) {
      const Stamp stamp = {.local_step = i % 2 == 0 ? INT64_MAX : accumulator_->Info().global_step};
      const auto attempt = [&](uint32_t number) {
        const CallId call = {lane, static_cast<uint64_t>(i) + 1, number};
        return accumulator_->Apply(call, stamp, ones_(), real_.budget().Hold(1)).value().accepted;
      };
      const bool accepted = attempt(0);
      EXPECT_EQ(attempt(1), accepted);
      accepted_ += accepted ? 1 : 0;
    }
    ++senders_done_;
  }

  void Collect(uint64_t lane) {
    for (uint64_t sequence = 1;; ++sequence) {
      if (senders_done_ == kSenders && accumulator_->Info().num_accumulated == 0) return;
      const int64_t required = 1 + sequence % 3;
      Promise<Result> retry;
      accumulator_->Take({lane, sequence, 0}, required, [](const Result&) {});
      const WaitId take = accumulator_->Take({lane, sequence, 1}, required, retry.Setter());
      std::this_thread::yield();
      if (accumulator_->Cancel(take)) continue;

      const Result sum = retry.Get();
      const auto values = ValuesOf(sum.value()).template values<float>();
      EXPECT_EQ(std::ranges::count(values, values.front()), std::ssize(values));
      EXPECT_GE(values.front(), required);
      taken_ += static_cast<int64_t>(values.front());
      ++takes_;
      accumulator_->Acknowledge({lane, sequence});
    }
  }

  const int gradients_each_;
  const std::function<typename Kind::Gradient()> ones_;
  RealRuntime real_;
  std::shared_ptr<HostedAccumulator<Kind>> accumulator_ =
      HostedAccumulator<Kind>::Create({.reduction = Reduction::kSum}, 1, real_.runtime());
  std::atomic<int> senders_done_ = 0;
  std::atomic<int64_t> accepted_ = 0;
  std::atomic<int64_t> taken_ = 0;
  std::atomic<int64_t> takes_ = 0;
};

TEST(OnceOnThreads, EachSmallGradientIsTakenOnce) {
  Contest<DenseKind>(1000, [] { return Tensor::Full(DType::kFloat32, {8}, 1); }).Run();
}

TEST(OnceOnThreads, EachGradientThatThePoolAddsIsTakenOnce) {
  constexpr int64_t kElements = kCheapWorkBytes / sizeof(float) + 1;
  Contest<DenseKind>(10, [] { return Tensor::Full(DType::kFloat32, {kElements}, 1); }).Run();
}

TEST(OnceOnThreads, EachSparseGradientIsTakenOnce) {
  Contest<SparseKind>(500, [] {
    return IndexedSlices{Tensor::Vector<int64_t>({5, 0, 9}),
                         Tensor::Full(DType::kFloat32, {3, 4}, 1)};
  }).Run();
}

}  // namespace
}  // namespace gradpool::test
