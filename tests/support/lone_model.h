// A hosted model in a cluster of one, with a method for each call. As a daemon's handlers do, each
// stages its part and submits its input.
#pragma once

#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "model/hosted_model.h"
#include "spec/validation.h"

namespace gradpool {

struct PushRequest {
  CallId call;
  Stamp stamp;
  Bundle bundle;
  Bulletin::Riders riders;
  BatchRequests batches;
  uint64_t digest = 0;
  Bookmark since;
  Charge reservation;
  bool is_preview = false;
};

struct ReadingWithNews : Reading {
  News news;
};

struct StepReply {
  PushVerdict verdict;
  ReadingWithNews reading;
};

class LoneModel {
 public:
  // The callback of a call that is cancelled does not run.
  template <typename T>
  using Callback = std::function<void(absl::StatusOr<T>)>;

  // A record, and how to stage its call's part again, as a standby would from its own copy.
  struct Logged {
    Record record;
    std::function<Part(Engine&)> stage;
  };

  // With `log`, which must outlive it, it is for one thread.
  static absl::StatusOr<std::shared_ptr<LoneModel>> Create(const ModelSpec& spec, uint64_t identity,
                                                           const Runtime& runtime,
                                                           std::vector<Logged>* log = nullptr) {
    GP_RETURN_IF_ERROR(Validate(spec));
    HostedModel::Ties ties;
    if (log != nullptr) ties.on_record = [log](const Record& record) { log->push_back({record}); };
    return std::make_shared<LoneModel>(
        HostedModel::Create(spec, spec.variables, identity, runtime, ties), runtime, log);
  }

  static absl::StatusOr<std::shared_ptr<LoneModel>> Restore(SavedModel saved, uint64_t identity,
                                                            const Runtime& runtime) {
    GP_ASSIGN_OR_RETURN(auto model, HostedModel::Restore(std::move(saved), identity, runtime, {}));
    return std::make_shared<LoneModel>(std::move(model), runtime, nullptr);
  }

  LoneModel(std::shared_ptr<HostedModel> model, const Runtime& runtime, std::vector<Logged>* log)
      : model_(std::move(model)), executor_(runtime.executor), log_(log) {}

  void Replay(const Logged& logged) {
    model_->Replay(logged.record,
                   logged.stage ? std::make_shared<Part>(logged.stage(model_->engine())) : nullptr);
  }

  // For these two, no value means that a preview needs its elements.
  absl::StatusOr<std::optional<PushVerdict>> Push(PushRequest push) {
    const input::Push in = InputOf(push);
    absl::StatusOr<PushVerdict> verdict = Ask(push.call, in, StagerOf(push));
    if (IsUndecided(verdict.status())) return std::nullopt;
    return verdict;
  }

  absl::StatusOr<std::optional<WaitId>> Step(PushRequest push, const Callback<StepReply>& done) {
    struct Early {
      std::thread::id caller = std::this_thread::get_id();
      std::optional<absl::Status> failure = absl::OkStatus();  // No value once Step has returned.
    };
    const auto early = std::make_shared<Early>();
    const Callback<StepReply> later = [early, done](absl::StatusOr<StepReply> reply) {
      if (reply.ok() || early->caller != std::this_thread::get_id() || !early->failure)
        return done(std::move(reply));
      early->failure = reply.status();
    };
    const input::Step in = {InputOf(push), push.since};
    const WaitId wait = Read(push.call, in, later, ReplyOf, 0, StagerOf(push));
    const absl::Status failure = *std::exchange(early->failure, std::nullopt);
    if (IsUndecided(failure)) return std::nullopt;
    GP_RETURN_IF_ERROR(failure);
    return wait;
  }

  WaitId Pull(const std::string& worker, int64_t min_step, const Callback<ReadingWithNews>& done,
              const Bookmark& since = {}) {
    return Read({}, input::Pull{worker, min_step, since}, done,
                [](Share& share, Tidings& tidings) { return ReplyOf(share, tidings).reading; });
  }

  WaitId TakeGradient(const Callback<TakenGradient>& done) {
    return Read({}, input::TakeGradient(), done,
                [](Share& share, Tidings&) { return share.gradient(); });
  }

  void Lookup(const CallId& call, const std::string& worker, const NamedTensors& ids, bool create,
              const Callback<LookupResult>& done) {
    Read(call, input::Serve{worker}, done,
         [=](Share& share, Done&) { return share.Lookup(call, ids, {create}); });
  }

  // This is work for the executor.
  void State(const Callback<ModelState>& done) {
    const auto join = [](Share& share, ModelState& state) {
      ModelState tensors = share.State();
      state.step = tensors.step;
      state.variables = std::move(tensors.variables);
      state.optimizer_state = std::move(tensors.optimizer_state);
      state.tables = std::move(tensors.tables);
      return std::move(state);
    };
    Read({}, input::GetState(), done, join, Engine::kMuchWork);
  }

  absl::StatusOr<int64_t> Assign(const CallId& call, std::optional<int64_t> step,
                                 const NamedTensors& values) {
    if (spec().optimizer) return FailedPrecondition("it has an optimizer");
    return Ask(call, input::Assign{step},
               [values](Engine&) { return Engine::StageAssign(values, {}); });
  }

  absl::StatusOr<bool> Edit(const CallId& call, const NamedTensors& values,
                            std::optional<Bookmark> only_at = std::nullopt) {
    input::Edit edit = {.only_at = only_at};
    for (const auto& [name, value] : values) edit.names.push_back(name);
    return Ask(call, edit, [values](Engine&) { return Engine::StageEdit({values}, {}); });
  }

  absl::Status Load(const CallId& call, const ModelState& state, uint64_t incarnation) {
    input::Load load = {state, incarnation};
    load.state.variables = {};
    load.state.optimizer_state = {};
    load.state.tables = {};
    return Ask(call, load, [state](Engine& engine) { return engine.StageLoad(state); }).status();
  }

  absl::StatusOr<input::Report::Answer> Report(input::Report report) {
    return Ask({}, std::move(report));
  }
  WaitId TakeBatches(input::TakeBatches take, const Callback<TakenBatches>& done) {
    return model_->Submit({}, std::move(take), nullptr, UnlessCancelled(done));
  }
  WaitId BeginTask(input::BeginTask task, const Callback<TaskClaim>& done) {
    return model_->Submit({}, std::move(task), nullptr, UnlessCancelled(done));
  }
  absl::Status EndTask(const CallId& call, input::EndTask task) {
    return Ask(call, std::move(task)).status();
  }
  absl::StatusOr<bool> Claim(const CallId& call, const std::string& key) {
    return Ask(call, input::Claim{key});
  }
  absl::StatusOr<PartClaim> ClaimPart(const CallId& call, const std::string& worker,
                                      const PartRequest& request) {
    return Ask(call, input::ClaimPart{worker, request});
  }
  absl::Status Join(const std::string& worker) {
    return Ask({}, input::Join{worker, spec()}).status();
  }
  absl::Status Leave(const CallId& call, const std::string& worker) {
    return Ask(call, input::Leave{worker}).status();
  }
  absl::Status SetHyperparameters(const CallId& call, const HyperparametersByGroup& changes) {
    return Ask(call, input::SetHyperparameters{changes}).status();
  }
  absl::Status Reconfigure(const CallId& call, const Settings& values,
                           const std::vector<std::string>& names) {
    return Ask(call, input::Reconfigure{values, names}).status();
  }
  void Heartbeat(const std::string& worker, uint64_t connection) {
    model_->Tell(input::Heartbeat{worker, connection});
  }
  void Disconnect(const std::string& worker, uint64_t connection) {
    model_->Tell(input::Disconnect{worker, connection});
  }

  bool Cancel(WaitId wait) { return model_->Cancel(wait); }
  void Close(const absl::Status& reason) { model_->Close(reason); }
  void Reopen() { model_->Reopen(); }
  void Freeze(Engine::OnFrozen done) { model_->Freeze(std::move(done)); }
  ModelInfo Info() const { return model_->Info(); }
  std::string Explain() const { return model_->Explain(); }
  ModelSpec spec() const { return model_->Inspect(&Job::CurrentSpec); }
  int64_t step() const { return model_->Inspect(&Job::published); }
  uint64_t incarnation() const { return model_->Inspect(&Job::incarnation); }
  const HostedModel& hosted() const { return *model_; }

 private:
  using Stager = std::function<Part(Engine&)>;

  static input::Push InputOf(const PushRequest& push) {
    return {push.bundle.worker, push.stamp,  push.bundle.weight, push.riders,
            push.batches,       push.digest, std::nullopt,       push.is_preview};
  }

  static StepReply ReplyOf(Share& share, Tidings& tidings) {
    return {std::move(tidings.verdict), {share.Read(), std::move(tidings.news)}};
  }

  Stager StagerOf(PushRequest& push) const {
    return [&executor = executor_, bundle = std::move(push.bundle),
            reservation =
                std::make_shared<Charge>(std::move(push.reservation))](Engine& engine) mutable {
      Part part =
          Engine::StagePush(std::move(bundle), std::move(*reservation), engine.checks(), executor);
      engine.ReserveGrowth(part);
      return part;
    };
  }

  template <typename T>
  static Callback<T> UnlessCancelled(const Callback<T>& done) {
    return [done](absl::StatusOr<T> answer) {
      if (answer.status() != Coordinator::GivenUp()) done(std::move(answer));
    };
  }

  // Runs `submit(part)`. The call's record is the next one of the log.
  template <typename Submit>
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a copy would hold on to lent tensors.
  auto Staging(Stager stage, Submit submit) {
    const size_t record = log_ != nullptr ? log_->size() : 0;
    const Stager again = log_ != nullptr ? stage : nullptr;
    auto result = submit(std::make_shared<Part>(stage ? stage(model_->engine()) : Part()));
    // A copy, since staging uses a push up.
    if (again) (*log_)[record].stage = [again](Engine& engine) { return Stager(again)(engine); };
    return result;
  }

  template <typename In>
  absl::StatusOr<typename In::Answer> Ask(const CallId& call, In in, Stager stage = nullptr) {
    return Staging(std::move(stage), [&](std::shared_ptr<Part> part) {
      return model_->Ask(call, std::move(in), std::move(part));
    });
  }

  // Answers with `read(Share&, In::Answer&)`.
  template <typename In, typename T, typename ReadShare>
  WaitId Read(const CallId& call, In in, const Callback<T>& given, ReadShare read, size_t bytes = 0,
              Stager stage = nullptr) {
    using Answer = typename In::Answer;
    const Callback<T> done = UnlessCancelled(given);
    // A lookup creates rows, so a replica must be served too.
    Stager serving = [stage = std::move(stage), read](Engine& engine) mutable {
      Part part = stage ? stage(engine) : Part();
      part.serve = [read](const absl::StatusOr<Share*>& share) {
        Answer unused;
        std::ignore = read(**share, unused);
      };
      return part;
    };
    return Staging(std::move(serving), [&](std::shared_ptr<Part> part) {
      const auto decided = std::make_shared<Answer>();
      part->serve_bytes = bytes;
      part->serve = [done, decided, read](const absl::StatusOr<Share*>& share) {
        share.ok() ? done(read(**share, *decided)) : done(share.status());
      };
      return model_->Submit(
          call, std::move(in), std::move(part), [done, decided](absl::StatusOr<Answer> answer) {
            answer.ok() ? void(*decided = *std::move(answer)) : done(answer.status());
          });
    });
  }

  const std::shared_ptr<HostedModel> model_;
  Executor& executor_;
  std::vector<Logged>* const log_;
};

}  // namespace gradpool
