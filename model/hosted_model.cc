#include "model/hosted_model.h"

#include <vector>

#include "absl/container/inlined_vector.h"

namespace gradpool {
namespace {

bool IsCall(const Input& input) {
  return std::visit([]<typename In>(const In&) { return requires { typename In::Answer; }; },
                    input);
}

// Gives an observer the times of the daemon's clock.
class ShiftedObserver final : public ModelObserver {
 public:
  ShiftedObserver(std::shared_ptr<ModelObserver> observer, absl::Duration ahead)
      : observer_(std::move(observer)), ahead_(ahead) {}

  void OnPush(const std::string& worker, int64_t local_step, bool accepted, absl::Time began,
              absl::Time now) override {
    observer_->OnPush(worker, local_step, accepted, began - ahead_, now - ahead_);
  }
  void OnStep(int64_t step, int64_t count, absl::Time began, absl::Time first_gradient,
              absl::Time now) override {
    observer_->OnStep(step, count, began - ahead_, first_gradient - ahead_, now - ahead_);
  }

 private:
  const std::shared_ptr<ModelObserver> observer_;
  const absl::Duration ahead_;
};

}  // namespace

std::shared_ptr<HostedModel> HostedModel::Create(const ModelSpec& spec, NamedTensors pieces,
                                                 uint64_t identity, const Runtime& runtime,
                                                 Ties ties) {
  auto engine = std::make_shared<Engine>(spec, std::move(pieces), ties.sharding, identity, runtime);
  Job job(engine->spec(), identity, ties.max_workers, runtime.clock.Now());
  return Start(std::move(engine), {std::move(job), nullptr}, identity, runtime.clock, {},
               std::move(ties));
}

absl::StatusOr<std::shared_ptr<HostedModel>> HostedModel::Restore(SavedModel saved,
                                                                  uint64_t identity,
                                                                  const Runtime& runtime,
                                                                  Ties ties) {
  GP_ASSIGN_OR_RETURN(auto engine, Engine::Restore(saved, ties.sharding, identity, runtime));
  Job job(engine->spec(), identity, ties.max_workers, runtime.clock.Now());
  job.Restore(std::move(saved.job), saved.step);
  return Start(std::move(engine), {std::move(job), nullptr}, identity, runtime.clock, {},
               std::move(ties));
}

std::shared_ptr<HostedModel> HostedModel::TakeOver(std::shared_ptr<Engine> engine,
                                                   std::optional<Coordinator> coordinator,
                                                   uint64_t identity, Clock& clock, Ties ties) {
  if (!coordinator)
    coordinator.emplace(Job(engine->spec(), identity, ties.max_workers, clock.Now()), nullptr);
  const absl::Duration ahead = coordinator->job.now - clock.Now();
  if (ties.observer) ties.observer = std::make_shared<ShiftedObserver>(ties.observer, ahead);
  auto model =
      Start(std::move(engine), *std::move(coordinator), identity, clock, ahead, std::move(ties));
  model->Tell(input::TakeOver());
  return model;
}

HostedModel::HostedModel(std::shared_ptr<Engine> engine, Coordinator coordinator, uint64_t identity,
                         Clock& clock, absl::Duration ahead, Ties ties)
    : engine_(std::move(engine)),
      identity_(identity),
      clock_(clock),
      ahead_(ahead),
      ties_(std::move(ties)),
      coordinator_(std::move(coordinator)),
      alarm_(clock) {
  coordinator_.set_observer(ties_.observer);
  coordinator_.job.copies_pushes = ties_.defer != nullptr;
  // Shard 0's orders expire the rows of all.
  if (ties_.sharding.shard.index != 0) coordinator_.job.tend_at = absl::InfiniteFuture();
}

std::shared_ptr<HostedModel> HostedModel::Start(std::shared_ptr<Engine> engine,
                                                Coordinator coordinator, uint64_t identity,
                                                Clock& clock, absl::Duration ahead, Ties ties) {
  std::shared_ptr<HostedModel> model(new HostedModel(std::move(engine), std::move(coordinator),
                                                     identity, clock, ahead, std::move(ties)));
  MutexLock lock(model->mu_);
  model->alarm_.OnRing([weak = std::weak_ptr(model)] {
    if (const auto self = weak.lock()) self->Tell(input::Wake());
  });
  return model;
}

WaitId HostedModel::Append(Record record, OpenCall call) {
  // Callbacks may call the model, and so may those that freeing a part's memory sets off. So both
  // wait for the end of the lock.
  Charge growth = call.part ? std::move(call.part->growth) : Charge();
  std::vector<Coordinator::Answer> answers;
  absl::InlinedVector<OpenCall, 4> ended;  // For each of the answers.
  std::vector<std::string> warnings;
  WaitId wait = 0;
  const std::shared_ptr<Part> no_part;
  {
    StrandLock lock(mu_, engine_->strand());
    const bool is_new = record.number == 0;
    GP_CHECK(is_new || record.number == last_record_ + 1);
    record.number = ++last_record_;
    if (is_new) record.time = Now();
    if (is_new) record.date = clock_.Date();
    if (is_new && call.part) record.found = call.part->found;
    if (IsCall(record.input)) calls_[record.number] = std::move(call);

    answers = coordinator_.Decide(record);
    if (ties_.on_record) ties_.on_record(record);
    for (Coordinator::Answer& answer : answers) {
      if (!answer.is_served) continue;
      OpenCall& served = calls_.at(answer.record);
      served.part->serve =
          [done = std::move(served.done), answer = std::move(answer),
           serve = std::move(served.part->serve)](absl::StatusOr<Share*> share) mutable {
            if (share.ok()) done(answer);
            if (serve) serve(std::move(share));
          };
    }
    std::vector<std::shared_ptr<Part>> deferred;
    for (const Order& order : record.orders) {
      const auto open = calls_.find(order.record);
      const std::shared_ptr<Part>& part = open == calls_.end() ? no_part : open->second.part;
      ties_.defer ? deferred.push_back(part) : engine_->Apply(order, part.get());
    }
    for (const Coordinator::Answer& answer : answers)
      ended.push_back(std::move(calls_.extract(answer.record).mapped()));

    if (calls_.contains(record.number)) wait = record.number;
    warnings = coordinator_.job.health.TakeWarnings();
    if (std::holds_alternative<input::Wake>(record.input)) alarm_.Clear();
    if (is_new) alarm_.NoLaterThan(coordinator_.job.wake_at - ahead_);
    if (ties_.defer) ties_.defer(engine_, std::move(record), std::move(deferred));
  }
  growth.Release();
  for (size_t i = 0; i < answers.size(); ++i) {
    // Memory that a sender has lent is given back before that sender hears anything.
    ended[i].part = nullptr;
    if (!answers[i].is_served) ended[i].done(answers[i]);
  }
  for (const std::string& warning : warnings) {
    if (ties_.on_warning) ties_.on_warning(warning);
  }
  return wait;
}

void HostedModel::Replay(Record record, std::shared_ptr<Part> part) {
  record.orders.clear();
  Append(std::move(record),
         {part ? std::move(part) : std::make_shared<Part>(), [](Coordinator::Answer&) {}});
}

void HostedModel::Abandon(const absl::Status& reason) {
  Tell(input::Close{reason, /*is_for_good=*/true});
  if (!ties_.defer) engine_->Abandon(reason);
}

bool HostedModel::Freeze(Engine::OnFrozen done) {
  // The job's half comes first, and then the share's.
  const auto job = std::make_shared<SavedModel>();
  Part part =
      engine_->StageFreeze([job, done = std::move(done)](absl::StatusOr<FrozenModel> frozen) {
        if (frozen.ok()) {
          frozen->saved.spec = std::move(job->spec);
          frozen->saved.job = std::move(job->job);
        }
        done(std::move(frozen));
      });
  const auto is_gone = std::make_shared<bool>(false);
  Submit({}, input::Save(), std::make_shared<Part>(std::move(part)),
         [job, is_gone](absl::StatusOr<SavedModel> saved) {
           saved.ok() ? void(*job = *std::move(saved)) : void(*is_gone = true);
         });
  return !*is_gone;
}

Coordinator HostedModel::CopyCoordinator() const {
  MutexLock lock(mu_);
  Coordinator copy = coordinator_;
  copy.set_observer(nullptr);
  return copy;
}

std::string HostedModel::Explain(WaitId wait) const {
  MutexLock lock(mu_);
  return coordinator_.Explain(wait, Now());
}

ModelInfo HostedModel::Info() const {
  ModelInfo info;
  if (ties_.sharding.shard.index == 0) {
    MutexLock lock(mu_);
    info = coordinator_.job.Describe(Now());
    info.num_waiting = coordinator_.num_waiting();
  }
  Share::Usage usage = engine_->usage();
  info.table_rows = std::move(usage.table_rows);
  info.memory = usage.bytes;
  return info;
}

}  // namespace gradpool
