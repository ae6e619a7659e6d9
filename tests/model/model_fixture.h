// A hosted model on a fake clock.
#pragma once

#include <memory>
#include <string>

#include "tests/support/fake_runtime.h"
#include "tests/support/lone_model.h"
#include "tests/support/matchers.h"
#include "tests/support/pending.h"

namespace gradpool::test {

// The model has one scalar, "w", which starts at 0 and is trained by SGD at a rate of 1.
class ModelFixture : public testing::Test, protected FakeRuntime {
 protected:
  void Create(const Settings& settings, std::optional<Optimizer> optimizer = Sgd{.lr = 1}) {
    const ModelSpec spec = {
        .variables = Variables(0), .optimizer = std::move(optimizer), .settings = settings};
    model_ = Must(LoneModel::Create(spec, 1, runtime()));
  }

  static NamedTensors Variables(double w) { return {{"w", Tensor::Scalar(w)}}; }
  static double W(const Reading& reading) { return reading.version->variables.at("w").item(); }

  // For the current step.
  PushRequest Request(const std::string& worker, double gradient = 1) {
    return {.stamp = {model_->incarnation(), step()},
            .bundle = {worker, {{"w", Tensor::Scalar(gradient)}}}};
  }

  absl::StatusOr<PushVerdict> Push(PushRequest request) {
    GP_ASSIGN_OR_RETURN(const auto verdict, model_->Push(std::move(request)));
    return verdict.value();
  }

  PushVerdict PushFor(int64_t local_step, const std::string& worker, double gradient = 1) {
    PushRequest request = Request(worker, gradient);
    request.stamp.local_step = local_step;
    return Must(Push(std::move(request)));
  }

  PushVerdict Push(const std::string& worker, double gradient = 1) {
    return PushFor(step(), worker, gradient);
  }

  Pending<StepReply> Step(PushRequest request) {
    Pending<StepReply> reply;
    reply.id = Must(model_->Step(std::move(request), reply.Callback())).value();
    return reply;
  }

  Pending<ReadingWithNews> Pull(int64_t min_step = 0) {
    Pending<ReadingWithNews> reading;
    reading.id = model_->Pull("", min_step, reading.Callback());
    return reading;
  }

  // Gives each a lease, through a stale push, and a connection numbered 1.
  void Join(const std::vector<std::string>& workers) {
    for (const std::string& worker : workers) {
      model_->Heartbeat(worker, 1);
      PushRequest request = Request(worker);
      ++request.stamp.incarnation;
      Must(Push(std::move(request)));
    }
  }

  void Load(int64_t step, double w) {
    Must(model_->Load({}, {.step = step, .variables = Variables(w)}, model_->incarnation() + 1));
    executor.RunAll();
  }

  // Whether the step ends exactly `delay` from now, if nothing else happens.
  testing::AssertionResult FlushesAfter(absl::Duration delay) {
    const int64_t before = step();
    clock.Advance(delay - absl::Nanoseconds(1));
    if (step() != before) return testing::AssertionFailure() << "it flushed early";
    clock.Advance(absl::Nanoseconds(1));
    if (step() == before + 1) return testing::AssertionSuccess();
    return testing::AssertionFailure() << model_->Explain();
  }

  int64_t step() { return model_->Info().step; }
  double w() { return W(Pull().value()); }

  std::string holders() {
    std::string names;
    for (const WorkerInfo& worker : model_->Info().workers) {
      if (worker.holds_lease) names += worker.name;
    }
    return names;
  }

  std::shared_ptr<LoneModel> model_;
};

}  // namespace gradpool::test
