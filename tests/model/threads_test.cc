// Hosted models on real threads. ThreadSanitizer runs these too.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <span>

#include "tests/support/lone_model.h"
#include "tests/support/threads.h"

namespace gradpool::test {
namespace {

constexpr int kWorkers = 3;

// Every gradient is -1 and the rate is 1, so at step s every element of the model is s. A read
// that mixes two steps, or a step that lacks or repeats part of a push, shows as another number.
class Job {
 public:
  Job(const Settings& settings, int64_t elements, int64_t steps, bool has_optimizer = true)
      : elements_(elements), steps_(steps), has_optimizer_(has_optimizer) {
    ModelSpec spec = {.variables = Variables(0), .settings = settings};
    spec.tables["t"] = {.dim = 2, .optimizer = Sgd{.lr = 1}, .init = Table::Init::kZeros};
    if (has_optimizer) spec.optimizer = Sgd{.lr = 1};
    model_ = LoneModel::Create(spec, 1, real_.runtime()).value();
  }

  void Run() {
    std::jthread reader([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) ReadSlowly();
    });
    std::jthread meddler([&](const std::stop_token& stop) {
      for (uint64_t round = 1; !stop.stop_requested(); ++round) Meddle(round);
    });
    std::jthread optimizer([&] {
      while (!has_optimizer_ && Optimize()) {
      }
    });
    std::jthread workers([&] { OnThreads(kWorkers, [&](int worker) { Work(worker + 1); }); });

    Promise<absl::StatusOr<Reading>> last;
    model_->Pull("", steps_, last.Setter());
    EXPECT_GE(last.Get().value().version->step, steps_);
    reader = {};
    meddler = {};
    model_->Close(absl::CancelledError("finished"));
    workers.join();
    optimizer.join();
    EXPECT_EQ(model_->Info().accepted, accepted_);
    model_.reset();
    EXPECT_EQ(real_.Finish(), 0);
  }

 private:
  static Tensor Filled(const Shape& shape, double value) {
    return Tensor::Full(DType::kFloat32, shape, value);
  }
  NamedTensors Variables(double value) const {
    return {{"a", Filled({elements_}, value)}, {"b", Filled({3}, value)}};
  }

  static void ExpectStep(std::span<const float> values, int64_t step) {
    // The mean of three may be rounded.
    const auto is_right = [&](float value) { return std::abs(value - step) < 0.01; };
    EXPECT_TRUE(std::ranges::all_of(values, is_right)) << "torn at step " << step;
  }

  PushRequest Request(const CallId& call, const Stamp& stamp) {
    Bundle bundle = {.worker = std::to_string(call.lane)};
    for (auto& [name, gradient] : Variables(-1)) bundle.gradients[name] = std::move(gradient);
    bundle.gradients["t"] = IndexedSlices{Tensor::Vector<int64_t>({7}), Filled({1, 2}, -1)};
    return {.call = call,
            .stamp = stamp,
            .bundle = std::move(bundle),
            .reservation = real_.budget().Hold(1)};
  }

  // Pushes, and then retries the same call as a Step. Ends when the model is closed.
  void Work(uint64_t lane) {
    Stamp stamp = {1, 0};
    for (uint64_t sequence = 1;; ++sequence) {
      const auto verdict = model_->Push(Request({lane, sequence, 0}, stamp));
      if (!verdict.ok()) return ExpectClosed(verdict.status());
      accepted_ += (*verdict)->accepted ? 1 : 0;

      Promise<absl::StatusOr<StepReply>> promise;
      const auto wait = model_->Step(Request({lane, sequence, 1}, stamp), promise.Setter());
      if (!wait.ok()) return ExpectClosed(wait.status());
      const auto reply = promise.Get();
      if (!reply.ok()) return ExpectClosed(reply.status());

      const Version& version = *reply->reading.version;
      ExpectStep(version.variables.at("b").values<float>(), version.step);
      const bool same_incarnation = version.incarnation == (*verdict)->incarnation;
      EXPECT_EQ(reply->verdict.accepted, (*verdict)->accepted && same_incarnation);
      stamp = {version.incarnation, version.step};
    }
  }

  static void ExpectClosed(const absl::Status& status) {
    EXPECT_TRUE(absl::IsCancelled(status)) << status;
  }

  bool Optimize() {
    Promise<absl::StatusOr<StepGradient>> promise;
    model_->TakeGradient(promise.Setter());
    const auto taken = promise.Get();
    if (!taken.ok()) return false;
    ExpectStep(std::get<Tensor>(taken->gradients.at("a")).values<float>(), -1);
    const absl::Status status =
        model_->Assign({}, taken->step, Variables(taken->step + 1)).status();
    return status.ok() || absl::IsFailedPrecondition(status);  // A load may have come between.
  }

  // Reads in pieces under a loan, while steps go by.
  void ReadSlowly() {
    struct Notes {
      int64_t step;
      std::span<const float> values;
      Loan loan;
    };
    Promise<Notes> promise;
    model_->Pull("reader", 0, [set = promise.Setter()](absl::StatusOr<Reading> reading) {
      const Version& version = *reading->version;
      set({version.step, version.variables.at("a").values<float>(), std::move(reading->loan)});
    });
    const Notes notes = promise.Get();
    const size_t piece = notes.values.size() / 4;
    for (size_t at = 0; at < notes.values.size(); at += piece) {
      std::this_thread::yield();
      const Grip grip = notes.loan();
      if (grip.hold == nullptr) return;
      ExpectStep(notes.values.subspan(at, piece), notes.step);
    }
  }

  // All the other calls, none of which may disturb the job.
  void Meddle(uint64_t round) {
    model_->Heartbeat("1", round);
    if (round % 8 == 0) model_->Disconnect("1", round);
    EXPECT_TRUE(model_->Leave({}, "2").ok());
    EXPECT_TRUE(model_->Reconfigure({}, {.max_idle = absl::Seconds(round)}, {"max_idle"}).ok());
    EXPECT_TRUE(model_->Claim({}, std::to_string(round)).value());
    EXPECT_FALSE(model_->Explain().empty());
    model_->Cancel(model_->Pull("", model_->Info().step + 1, [](const auto&) {}));

    Promise<absl::StatusOr<LookupResult>> lookup;
    const NamedTensors ids = {{"t", Tensor::Vector<int64_t>({7})}};
    model_->Lookup({}, "meddler", ids, /*create=*/true, lookup.Setter());
    const LookupResult found = lookup.Get().value();
    ExpectStep(found.rows.at("t").values<float>(), found.step);

    if (round % 4 != 0) return;
    Promise<absl::StatusOr<ModelState>> promise;
    model_->State(promise.Setter());
    ModelState state = promise.Get().value();
    ExpectStep(state.variables.at("a").values<float>(), state.step);
    if (round <= kLastLoad) {
      EXPECT_TRUE(model_->Load({}, state, round).ok());
    }
  }

  static constexpr uint64_t kLastLoad = 20;

  const int64_t elements_;
  const int64_t steps_;
  const bool has_optimizer_;
  RealRuntime real_;
  std::shared_ptr<LoneModel> model_;
  std::atomic<int64_t> accepted_ = 0;
};

TEST(UntornOnThreads, WithAFixedQuorum) { Job({.quorum = 2}, 64, 200).Run(); }

TEST(UntornOnThreads, WithBackupsAndTimersThatEndSteps) {
  Job({.backups = 1, .deadline = absl::Microseconds(300), .lease = absl::Milliseconds(2)}, 64, 200)
      .Run();
}

TEST(UntornOnThreads, WithStepsThatOnlyTheDeadlineEnds) {
  Job({.quorum = kWorkers + 1, .deadline = absl::Microseconds(100)}, 64, 100).Run();
}

TEST(UntornOnThreads, WithTheCallerAsOptimizer) {
  Job({.quorum = 2, .max_staleness = 1}, 64, 200, /*has_optimizer=*/false).Run();
}

TEST(UntornOnThreads, WithVariablesThatThePoolUpdates) {
  Job({.quorum = 2}, kCheapWorkBytes / sizeof(float) + 4, 12).Run();
}

}  // namespace
}  // namespace gradpool::test
