#include "gradpool/local_steps.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <iterator>
#include <utility>

#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "client/background.h"
#include "client/fragments.h"
#include "client/local_options.h"
#include "client/pushes.h"
#include "client/restock.h"
#include "client/stride.h"
#include "spec/validation.h"
#include "tensor/kernels.h"
#include "wire/network/channel.h"

namespace gradpool {
namespace client {
namespace {

constexpr absl::Duration kLongestWithNoCall = absl::Seconds(1);
constexpr absl::Duration kTimeToExplain = absl::Seconds(1);

// a + scale * b, in the wide type.
Tensor Plus(const Tensor& a, double scale, const Tensor& b) {
  const DType wide = WideType(a.dtype());
  Tensor sum = a.dtype() == wide ? a.Clone() : a.Cast(wide);
  VisitWideType(wide, [&]<typename T>(T) {
    kernels::Accumulate(b.dtype(), b.data(), static_cast<T>(scale), sum.mutable_values<T>());
  });
  return sum;
}

template <typename Map>
std::vector<std::string> KeysOf(const Map& map) {
  std::vector<std::string> keys;
  keys.reserve(map.size());
  for (const auto& [key, value] : map) keys.push_back(key);
  return keys;
}

}  // namespace

// Invariant: for each trained variable, (this worker's value - `base_`) is the progress that the
// job lacks, less what is travelling. A merge moves the base, and the value along with it.
class Merger final : public Backlog {
 public:
  Merger(Model model, std::shared_ptr<Handle> handle, LocalOptions options)
      : model_(std::move(model)),
        handle_(std::move(handle)),
        options_(std::move(options)),
        variables_(options_.variables ? options_.variables : InPlace(own)),
        fragments_(handle_->spec, *options_.names, options_.fragments),
        stride_(handle_->spec.settings, options_),
        restock_(*handle_) {}
  ~Merger() override { GiveUp(); }

  absl::Status Step(const LocalStepOptions& step) {
    GP_RETURN_IF_ERROR(ValidateWeighted(step.weight, step.metrics));
    const std::optional<absl::Time> began = std::exchange(stepped_at_, std::nullopt);
    Count(step);
    stride_.Step(began ? std::optional(MonotonicNow() - *began) : std::nullopt,
                 fragments_.MeanUnmerged());
    if (is_lost_) return Reset(step.call);
    // No merge is to go on without a worker that has begun.
    if (!has_lease_) {
      KeepStocked();
      GP_RETURN_IF_ERROR(restock_.Await(step.call));
      has_lease_ = true;
    }
    if (std::exchange(is_due_, false)) return Push(*handle_, step.call);

    if (flight_ && (options_.wait ? since_sent_ >= options_.overlap
                                  : IsReady(flight_->arrival) && restock_.is_idle()))
      GP_RETURN_IF_ERROR(Land(step.call));
    if (!flight_ && since_sent_ >= stride_.StepsFor(StepsInTurn())) {
      GP_RETURN_IF_ERROR(Send());
      if (options_.wait && options_.overlap == 0) GP_RETURN_IF_ERROR(Land(step.call));
    }
    KeepStocked();
    stepped_at_ = MonotonicNow();
    return absl::OkStatus();
  }

  bool empty() const override { return !flight_ && fragments_.empty(); }
  void PushWithNextStep() override { is_due_ = true; }
  absl::Status AwaitBatches(const CallOptions& options) override { return restock_.Await(options); }

  // Each step of the model merges one fragment, so this takes up to a step for each.
  absl::Status Push(Handle& /*handle*/, const CallOptions& options) override {
    stepped_at_.reset();
    if (is_lost_) return Reset(options);
    while (!empty()) {
      if (!flight_) GP_RETURN_IF_ERROR(Send());
      GP_RETURN_IF_ERROR(Land(options));
    }
    return absl::OkStatus();
  }

  absl::Status CatchUp(const Bookmark& job, bool is_epoch_counted,
                       const CallOptions& options) override {
    if (!empty()) return is_epoch_counted ? Merge(options) : absl::OkStatus();
    return job == merge.bookmark() ? absl::OkStatus() : Reset(options);
  }

  absl::Status Merge(const CallOptions& options) {
    GP_RETURN_IF_ERROR(Push(*handle_, options));
    GP_ASSIGN_OR_RETURN(const Snapshot job, model_.Pull({std::vector<std::string>(), {}, options}));
    return job.bookmark() == merge.bookmark() ? absl::OkStatus() : Reset(options);
  }

  absl::Status Close(const CallOptions& options) {
    GP_RETURN_IF_ERROR(Merge(options));
    GP_RETURN_IF_ERROR(restock_.Await(options));
    has_lease_ = false;
    return model_.Leave(options);
  }

  absl::Status Reset(const CallOptions& options) {
    stepped_at_.reset();
    // The server would refuse another push into the step that has this one.
    if (flight_) GP_RETURN_IF_ERROR(Land(options));
    GiveUp();
    GP_ASSIGN_OR_RETURN(Snapshot job, PullSince(merge.bookmark(), options));
    return Replace(std::move(job));
  }

  const Stride& stride() const { return stride_; }

  NamedTensors own;
  Snapshot merge;  // The last one, with no variables.

 private:
  // The answer to a push.
  struct Arrival {
    Verdict verdict;
    Snapshot job;  // With the variables that may have changed, each in memory of its own.
  };

  // A fragment on its way to the server and back.
  struct Flight {
    Bookmark base;
    // This worker's values when it left. The flight's thread has them until it arrives.
    LocalVariables::Copy copy;
    std::vector<std::string> trained;   // Of those.
    bool is_rebased_elsewhere = false;  // The copy is from BeginCopy.
    int64_t since_sent = 0;
    int64_t steps = 0;  // That it has of this fragment.
    Stash batches;
    std::atomic<bool> is_given_up = false;
    std::future<absl::StatusOr<Arrival>> arrival;  // Last, so that its thread ends first.
  };

  // The fragments share `every` as evenly as they can.
  int64_t StepsInTurn() const {
    const int64_t turn = merge.step % options_.fragments;
    return (turn + 1) * options_.every / options_.fragments -
           turn * options_.every / options_.fragments;
  }

  void Count(const LocalStepOptions& step) {
    fragments_.Add(step.weight, *TakeHand(*handle_));
    ++since_sent_;
    if (step.weight == 0) return;
    for (const auto& [name, value] : step.metrics) {
      double& mean = metrics_[name];
      mean += (value - mean) * step.weight / (metric_weights_[name] += step.weight);
    }
  }

  // The loaders get enough for two periods, in every period.
  void KeepStocked() {
    const int64_t period = stride_.StepsFor(options_.every);
    const bool is_due = !has_lease_ || ++since_restock_ >= period ||
                        MonotonicNow() >= restock_.began() + kLongestWithNoCall;
    if (!is_due || !restock_.is_idle()) return;
    since_restock_ = 0;
    restock_.Begin(merge.bookmark(), 2 * period);
  }

  absl::Status CheckForms(const std::vector<std::string>& names, const NamedTensors& values) const {
    for (const std::string& name : names) {
      const Tensor& base = base_.at(name);
      const auto own_value = values.find(name);
      if (own_value != values.end() && own_value->second.dtype() == base.dtype() &&
          own_value->second.shape() == base.shape() && !own_value->second.is_outline())
        continue;
      return InvalidArgument("this worker's variable %s is %s, and must stay %s", Quote(name),
                             own_value == values.end() ? "gone" : Describe(own_value->second),
                             Describe(base));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<NamedTensors> Read(const std::vector<std::string>& names) const {
    GP_ASSIGN_OR_RETURN(NamedTensors values, variables_->Read(names));
    GP_RETURN_IF_ERROR(CheckForms(names, values));
    return values;
  }

  // Decoupled DiLoCo weighs a push by tokens * tokens / steps: more steps of fewer tokens each move
  // further, and are no better for it.
  double WeightOf(const Fragments::Progress& progress) const {
    if (progress.weight == 0) return 0;
    if (handle_->spec.reduction == Reduction::kSum) return 1;
    const double each_step = progress.weight / static_cast<double>(progress.steps);
    return std::clamp(progress.weight * (options_.wait ? 1 : each_step), 1e-30, 1e30);
  }

  absl::Status Send() {
    const std::vector<std::string>& names = fragments_.names(merge.step);
    GP_ASSIGN_OR_RETURN(std::optional<LocalVariables::Copy> copy, variables_->BeginCopy(names));
    const bool is_rebased_elsewhere = copy.has_value();
    if (!copy) {
      GP_ASSIGN_OR_RETURN(copy.emplace().values, variables_->Read(names));
      for (auto& [name, value] : copy->values) value = value.Clone();
    }
    GP_RETURN_IF_ERROR(CheckForms(names, copy->values));
    Flight& flight = flight_.emplace();
    flight.copy = *std::move(copy);
    flight.is_rebased_elsewhere = is_rebased_elsewhere;
    flight.base = merge.bookmark();
    flight.since_sent = std::exchange(since_sent_, 0);
    const Fragments::Progress progress = fragments_.Send(merge.step, flight.batches);
    flight.steps = progress.steps;
    PushOptions options = {.weight = WeightOf(progress),
                           .metrics = std::exchange(metrics_, {}),
                           .names = std::vector<std::string>(),
                           .call = InBackground(flight.is_given_up),
                           .since = flight.base,
                           .hand = std::make_shared<Hand>()};
    metric_weights_.clear();
    stride_.Tell(progress.steps, options);

    std::ranges::copy_if(names, std::back_inserter(flight.trained), [&](const std::string& name) {
      return !handle_->spec.buffers.contains(name);
    });
    flight.arrival = std::async(std::launch::async, &Merger::Fly, this, std::ref(flight), base_,
                                std::move(options));
    return absl::OkStatus();
  }

  // This and the next three run on the flight's thread, and so use only what is constant.
  absl::StatusOr<Arrival> Fly(Flight& flight, const NamedTensors& bases,
                              const PushOptions& options) const {
    auto& [sent, filled] = flight.copy;
    if (filled.valid()) {
      GP_RETURN_IF_ERROR(AwaitReady(filled, options.call, absl::InfiniteDuration()));
      GP_RETURN_IF_ERROR(filled.get());
    }
    NamedGradients deltas;
    for (const std::string& name : fragments_.names(flight.base.step)) {
      const Tensor& base = bases.at(name);
      const Tensor& value = sent.at(name);
      if (!handle_->spec.buffers.contains(name)) {
        deltas[name] = Plus(base, -1, value);
      } else if (!std::equal(value.data(), value.data() + value.byte_size(), base.data())) {
        deltas[name] = value;
      }
    }
    GP_ASSIGN_OR_RETURN(Arrival arrival, Exchange(deltas, bases, options, &flight.batches));
    if (!arrival.verdict.accepted || arrival.job.incarnation != flight.base.incarnation)
      return arrival;
    for (const std::string& name : flight.trained) {
      // A step of nothing but skips changes no variable, and what was sent with no weight is
      // dropped.
      const Tensor& value = arrival.job.variables.emplace(name, bases.at(name)).first->second;
      if (flight.is_rebased_elsewhere)
        std::copy_n(value.data(), value.byte_size(), sent.at(name).mutable_data());
    }
    return arrival;
  }

  absl::StatusOr<Arrival> Exchange(const NamedGradients& deltas, const NamedTensors& bases,
                                   const PushOptions& options, const Stash* batches) const {
    const Bookmark& base = *options.since;
    const bool packs =
        handle_->connection->compression().gradients == Compression::Gradients::kInt4;
    GP_ASSIGN_OR_RETURN(auto answers,
                        SendPush(*handle_, {deltas, base.step, options, /*is_step=*/true, batches,
                                            packs ? v1::CHANGES_INT4 : v1::CHANGES_EXACT}));
    Arrival arrival = {DecodeVerdict(*handle_, answers)};
    GP_ASSIGN_OR_RETURN(arrival.job, DecodeSnapshot(*handle_, answers));
    GP_ASSIGN_OR_RETURN(std::optional<NamedTensors> added, DecodeChanges(*handle_, answers));
    const Snapshot& job = arrival.job;
    if (added && arrival.verdict.accepted && job.incarnation == base.incarnation &&
        job.step == base.step + 1 && job.news.edited.empty()) {
      Detach(arrival.job);
      for (const auto& [name, change] : *added)
        arrival.job.variables[name] = Plus(bases.at(name), 1, change);
    } else {
      GP_ASSIGN_OR_RETURN(arrival.job, PullSince(base, options.call));
    }
    return arrival;
  }

  // Variables that do not change here may be large, and come only if they may have changed there.
  absl::StatusOr<Snapshot> PullSince(const Bookmark& held, const CallOptions& call) const {
    Snapshot job;
    const bool may_suffice =
        options_.names->size() < handle_->spec.variables.size() && held.incarnation != 0;
    if (may_suffice) {
      GP_ASSIGN_OR_RETURN(job, model_.Pull({options_.names, {}, call, held}));
    }
    if (!may_suffice || job.incarnation != held.incarnation || !job.news.edited.empty()) {
      GP_ASSIGN_OR_RETURN(job, model_.Pull({std::nullopt, {}, call, held}));
    }
    Detach(job);
    return job;
  }

  // The tensors of one answer share their memory, so one that is kept as a base would keep it all.
  void Detach(Snapshot& job) const {
    for (const std::string& name : *options_.names) {
      if (job.variables.contains(name)) job.variables[name] = job.variables[name].Clone();
    }
  }

  absl::Status ExplainWait() const {
    const absl::StatusOr<ModelInfo> info = model_.Info({kTimeToExplain});
    return Failure(absl::StatusCode::kDeadlineExceeded,
                   "timed out waiting for a merge of model %s, which goes on: %s",
                   Quote(handle_->name), info.ok() ? info->waiting_for : info.status().message());
  }

  absl::Status Land(const CallOptions& call) {
    const absl::Status ready =
        AwaitReady(flight_->arrival, call, handle_->connection->options().timeout);
    if (absl::IsDeadlineExceeded(ready)) return ExplainWait();
    GP_RETURN_IF_ERROR(ready);
    GP_RETURN_IF_ERROR(restock_.Await(call));
    absl::StatusOr<Arrival> arrival = flight_->arrival.get();
    // After a failure nobody knows whether the push has counted, so it must not be sent again.
    absl::Status status = arrival.ok() ? TakeIn(*arrival) : arrival.status();
    if (!status.ok()) GiveUp();
    flight_.reset();
    return status;
  }

  absl::Status TakeIn(Arrival& arrival) {
    auto& [verdict, job] = arrival;
    Flight& flight = *flight_;
    // A push that was refused though it was in time names a batch that another worker has had.
    const bool was_late = verdict.step != flight.base.step;
    if (job.incarnation != flight.base.incarnation || !(verdict.accepted || was_late)) {
      DropQueues(*handle_);
      return Replace(std::move(job));
    }
    fragments_.Land(verdict.accepted, flight.batches);
    if (!verdict.accepted) since_sent_ += flight.since_sent;

    NamedTensors values = job.variables;
    if (verdict.accepted && flight.is_rebased_elsewhere) {
      GP_RETURN_IF_ERROR(variables_->Rebase(flight.trained));
      for (const std::string& name : flight.trained) values.erase(name);
    }
    std::vector<std::string> trained = KeysOf(values);
    std::erase_if(trained, [&](const std::string& name) {
      return !base_.contains(name) || handle_->spec.buffers.contains(name);
    });
    GP_ASSIGN_OR_RETURN(const NamedTensors local, Read(trained));
    const NamedTensors& sent = flight.copy.values;
    for (const auto& [name, value] : local) {
      const Tensor& merged = (verdict.accepted && sent.contains(name) ? sent : base_).at(name);
      values[name] = Plus(Plus(value, -1, merged), 1, values[name]).Cast(value.dtype());
    }
    GP_RETURN_IF_ERROR(variables_->Write(values));
    const bool is_own_merge = verdict.accepted && job.step == flight.base.step + 1;
    Adopt(std::move(job), is_own_merge ? flight.steps : 0);
    return absl::OkStatus();
  }

  // `job` has every variable that may have changed.
  absl::Status Replace(Snapshot job) {
    Forget();
    GP_RETURN_IF_ERROR(variables_->Write(job.variables));
    is_lost_ = false;
    Adopt(std::move(job), 0);
    return absl::OkStatus();
  }

  void Adopt(Snapshot job, int64_t own_steps) {
    for (const std::string& name : *options_.names) {
      if (job.variables.contains(name)) base_[name] = job.variables.at(name);
    }
    job.variables.clear();
    stride_.Hear(job, own_steps, job.incarnation != merge.incarnation);
    if (fragments_.empty()) stride_.Settle();
    merge = std::move(job);
  }

  // The variables are then of no use until Replace.
  void Forget() {
    is_lost_ = true;
    fragments_.Clear();
    since_sent_ = 0;
    metrics_.clear();
    metric_weights_.clear();
  }

  void GiveUp() {
    if (flight_) flight_->is_given_up = true;
    flight_.reset();
    restock_.Cancel();
    Forget();
  }

  const Model model_;
  const std::shared_ptr<Handle> handle_;
  const LocalOptions options_;
  const std::shared_ptr<LocalVariables> variables_;

  NamedTensors base_;  // The job's values of the variables that change here, at `merge`.
  Fragments fragments_;
  Stride stride_;
  Restock restock_;
  int64_t since_restock_ = 0;  // Local steps.
  std::optional<absl::Time> stepped_at_;
  int64_t since_sent_ = 0;  // Local steps.
  Metrics metrics_;
  Metrics metric_weights_;
  bool is_lost_ = true;
  bool has_lease_ = false;
  bool is_due_ = false;
  std::optional<Flight> flight_;
};

}  // namespace client

absl::StatusOr<LocalSteps> Model::OpenLocalSteps(const LocalOptions& options) const {
  LocalOptions complete = options;
  complete.call = {};
  if (!complete.names) complete.names = client::KeysOf(spec().variables);
  GP_RETURN_IF_ERROR(WithContext(client::CheckLocal(spec(), complete), "model " + Quote(name())));
  // In a forked child, a flight has no thread to wait for.
  const std::shared_ptr<client::Merger> merger(
      new client::Merger(*this, handle_, std::move(complete)), [](client::Merger* closed) {
        if (wire::CheckNotForked().ok()) delete closed;
      });
  GP_RETURN_IF_ERROR(merger->Reset(options.call));
  MutexLock lock(handle_->mu);
  handle_->local_steps = merger;
  return LocalSteps(merger);
}

NamedTensors& LocalSteps::variables() const { return merger_->own; }
Snapshot LocalSteps::last_merge() const { return merger_->merge; }
int64_t LocalSteps::local_step() const { return std::llround(merger_->stride().position()); }

absl::Status LocalSteps::Step(const LocalStepOptions& options) const {
  return merger_->Step(options);
}
absl::Status LocalSteps::Merge(const CallOptions& options) const { return merger_->Merge(options); }
absl::Status LocalSteps::Close(const CallOptions& options) const { return merger_->Close(options); }

absl::Status LocalSteps::Reset(const CallOptions& options) const { return merger_->Reset(options); }

}  // namespace gradpool
