// Decides a model's records: who counts, when a step ends, and which calls are answered.
#pragma once

#include <any>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "accumulator/reply_cache.h"
#include "model/log/job.h"
#include "model/log/observer.h"
#include "model/log/record.h"

namespace gradpool {

// A state machine: it has no mutex, no clock and no tensor, and calls only its observer. A call is
// known by the number of the record that it began with, and is answered exactly once, by that
// record or a later one. Not thread-safe.
class Coordinator {
 public:
  struct Answer {
    uint64_t record;
    absl::Status status;
    std::any value;          // The input's Answer, unless it has failed.
    bool is_served = false;  // An order has the shards complete it.
  };

  // A read that waits for a step.
  struct Read {
    enum class For { kStep, kGradient };
    For what = For::kStep;
    int64_t min_step = 0;
    std::string worker;
    Bookmark since;
    // For a Step, whose remembered verdict is pinned while it waits.
    std::optional<PushVerdict> verdict;
    BatchRequests batches;
    CallId call;
  };

  using IdleInput = std::variant<input::TakeBatches, input::BeginTask>;

  // How a call that is cancelled is answered.
  static absl::Status GivenUp() { return absl::CancelledError("the call was given up"); }

  // `observer` may be null.
  Coordinator(Job job, std::shared_ptr<ModelObserver> observer);

  void set_observer(std::shared_ptr<ModelObserver> observer) { observer_ = std::move(observer); }

  // Fills in the record's orders. Records must come in the sequence of their numbers.
  std::vector<Answer> Decide(Record& record);

  int64_t num_waiting() const { return std::ssize(reads_) + std::ssize(idlers_); }
  // What a waiting call lacks.
  std::string Explain(WaitId wait, absl::Time now) const;

  // ---- For the inputs, while their record is being decided ----

  const Findings& found() const { return record_->found; }
  ModelObserver* observer() const { return observer_.get(); }
  // The order is about the record's call.
  void Issue(Order order);

  // Returns what `decide()`, a StatusOr, returned when the record's call was first made.
  template <typename Decide>
  auto Once(Decide decide) -> decltype(decide()) {
    GP_RETURN_IF_ERROR(job.closed);
    GP_ASSIGN_OR_RETURN(const Remembered* earlier, replies_.Find(record_->call, job.now));
    if (const auto* same = std::get_if<decltype(decide())>(earlier)) return *same;
    if (earlier != nullptr) return InvalidArgument("a retry must be of the same method");
    auto result = decide();
    if (!IsUndecided(result.status()))
      replies_.Remember(record_->call, Remembered(result), job.now);
    return result;
  }

  // Each of these four sees to it that the record's call is answered.
  void AnswerNow(std::any value);
  // Has the shards complete the answer, from their shares as they are now.
  void Serve(std::any value, Order::Kind kind = Order::Kind::kServe);
  // Serves it with Tidings, once what it waits for is there.
  void Park(Read read);
  // Tries the input until it has an answer. No step waits for the worker meanwhile.
  absl::Status Idle(const std::string& worker, IdleInput input);

  // For a push that has just been ordered added.
  void NoteUncopied(const input::Push& push);
  // Orders the uncopied pushes copied to the standbys. It must come before any answer that tells
  // of one of them, and before any order that changes the sum.
  void CopyPushes();
  // As input::TakeOver.
  void ForgetCalls();

  // Ends leases, answers idlers, and flushes if that is due. It follows every change that could
  // make a step due.
  void Advance();
  // For a change of the published step, or the model's closing.
  void AnswerThoseReady();
  // For a change that may have freed batches.
  void WakeIdlers();
  // Whether the call was still waiting.
  bool Cancel(WaitId wait);

  // As GP_MEMBERS, between two records.
  template <typename Archive>
  void serialize(Archive& archive) {  // NOLINT(readability-identifier-naming)
    archive(job, replies_, reads_, idlers_);
  }

  Job job;

 private:
  template <typename... Answers>
  using AnyResult = std::variant<absl::StatusOr<Answers>...>;
  using Remembered = AnyResult<Done, bool, int64_t, PushVerdict, PartClaim, input::Report::Answer,
                               input::Join::Answer>;

  // A call that waits for a batch or a task.
  struct Idler {
    std::string worker;
    IdleInput input;
    absl::Time began;
    GP_MEMBERS(worker, input, began)
  };

  bool TryToAnswer(uint64_t record, const Idler& idler);
  void ExpireRowsIfDue();
  void Flush();
  bool IsReady(const Read& read) const;
  void ServeRead(uint64_t record, Read read);

  std::shared_ptr<ModelObserver> observer_;
  ReplyCache<Remembered> replies_;
  std::map<uint64_t, Read> reads_;
  std::map<uint64_t, Idler> idlers_;

  // These belong to the record that is being decided.
  Record* record_ = nullptr;
  std::vector<Answer> answers_;
};

}  // namespace gradpool
