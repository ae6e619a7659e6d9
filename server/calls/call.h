// One request, from its header to its answer, whichever way it came.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "gradpool/v1/service.pb.h"
#include "server/calls/method.h"
#include "server/daemon.h"
#include "server/network/auth.h"
#include "wire/frames/payload.h"

namespace gradpool::server {

struct Reply {
  v1::AnyResponse message;
  wire::PayloadWriter payload;
  Charge charge;                       // Released when the payload has been sent.
  std::function<void()> acknowledged;  // Runs if the client says that it has it all.
};

// The client's end of a call. All but Post is called from the tasks that Post runs.
class Caller {
 public:
  virtual ~Caller() = default;

  // Runs tasks one at a time. `bytes` is as for Strand. Thread-safe.
  virtual void Post(std::function<void()> task, size_t bytes) = 0;
  // There is room for the payload. Call::Received is to follow.
  virtual void ReceivePayload() = 0;
  virtual void SendNotice(const std::string& text) = 0;
  // Ends the call.
  virtual void Send(absl::StatusOr<std::shared_ptr<Reply>> reply) = 0;
};

// Reserves memory for a request, runs its handler, and sees to it that a wait ends: with the
// answer, with a timeout that says what was missing, or because the client has gone.
//
// Use it from its caller's tasks, except where "any thread" is said.
class Call : public std::enable_shared_from_this<Call> {
 public:
  struct Wait {
    std::function<bool()> cancel;  // False if the answer is already on its way.
    std::function<std::string()> explain;
  };

  // For a call that is split over a cluster.
  struct Split {
    // On shard 0, from the staging of its own part until it has the others' findings.
    std::function<absl::Status(const Findings&)> decide;
    std::function<void()> on_end;  // Runs once the call can lead to nothing more.
  };

  struct Arrival {
    v1::AnyRequest request;  // With a method set.
    Access access = Access::kFull;
    uint64_t payload_size = 0;
    uint64_t inline_size = 0;  // Of the request itself.
    wire::PayloadWriter::Mode reply_mode = wire::PayloadWriter::Mode::kPayload;
    bool is_on_slow_link = false;
    absl::Duration transport_timeout = absl::InfiniteDuration();
    std::weak_ptr<const std::span<std::byte>> inbox;
  };

  Call(Daemon& daemon, std::shared_ptr<Caller> caller, Arrival arrival);

  // ---- For the caller ----

  // If the payload has not all come, the handler first gets a preview, which may spare the rest.
  void Start(bool payload_has_come);
  void Received(wire::PayloadReader payload);
  // The memory that its tensors take, once they have been unpacked.
  uint64_t tensor_bytes() const { return tensor_bytes_; }
  // Gives up whatever the call waits for or has reserved. No answer will be sent.
  void Abandon();
  // `status` with the name of the accumulator or model before its message.
  absl::Status Explained(const absl::Status& status) const;

  // ---- For handlers ----

  Daemon& daemon() const { return daemon_; }
  const v1::AnyRequest& request() const { return arrival_.request; }
  const Method& method() const { return method_; }
  const CallId& id() const { return id_; }
  bool is_reader() const { return arrival_.access != Access::kFull; }
  // `name`, or "" for a reader: a call in a worker's name would renew its lease.
  std::string Worker(const std::string& name) const { return is_reader() ? "" : name; }
  // The one that the method names, once it has been found.
  std::shared_ptr<HostedModel>& model() { return model_; }
  // Of the model that the caller means, or 0 for whichever has the name.
  uint64_t origin() const { return origin_; }
  // The shard that the call, or this part of it, is for. That of a lone server if it does not say.
  Shard shard() const { return shard_; }
  bool is_split() const { return shard_.count > 1 && method_.stage != nullptr; }
  Split& split() { return split_; }
  // Names what the call is about, for messages.
  void SetSubject(const char* kind, const std::string& name);

  // In a preview the payload's tensors are outlines. Answer, or call Proceed to be run again.
  bool is_preview() const { return is_preview_; }
  void Proceed();
  // Whether its part will be of no more use than to find what is wrong with it.
  bool is_only_checked() const { return is_preview_ || (daemon_.shard.count > 1 && !is_split()); }
  wire::PayloadReader& payload() { return payload_; }
  // The payload's share of the budget. If nobody takes it, it ends with the call.
  Charge TakeReservation() { return std::move(reservation_); }

  // Runs `then`, a handler, once there is room for `bytes` in flight; a few KiB are not counted.
  // Hold no reservation while waiting.
  void Reserve(uint64_t bytes, const std::function<absl::Status(Charge)>& then);
  // The answer will come later, through Answer.
  void Await(Wait wait);
  // As Await, for the other shards' parts, which get a moment even if the call may not wait.
  void AwaitParts(Wait wait);

  // ---- Any thread ----

  // For whoever is about to answer. If its message is left empty, so is the method's response.
  Reply& reply() { return *reply_; }
  // The client's shared memory for the reply's payload, or null. Tensors that lie there as they do
  // in the payload are not copied. Never read it, for the client can write to it. Let go of it
  // before answering with a failure.
  std::shared_ptr<const std::span<std::byte>> inbox() const { return arrival_.inbox.lock(); }
  // Fails if Reserve would.
  absl::Status CheckCouldReserve(uint64_t bytes) const;
  // Counts the reply as so many bytes, even beyond the limit.
  void CountReply(uint64_t bytes);
  // Ends the call with the failure, or with the reply. Only the first answer counts.
  void Answer(const absl::Status& status);
  // As Answer, from an order, which is carried out only once it has been confirmed.
  void AnswerConfirmed(const absl::Status& status);
  // These two run a task as one of the caller's, unless the call has ended by then. Run's is a
  // handler, which also ends the call's wait. `bytes` is as for Strand.
  void Continue(std::function<void()> task, size_t bytes = 0);
  void Run(std::function<absl::Status()> handler, size_t bytes = 0);

 private:
  absl::Status CheckAccess() const;
  absl::Status CountAsWaiter();
  void RunHandler();
  void End(absl::Status status);
  // Gives up all but the answer.
  void Conclude();
  // With --etcd: whether the answer must wait until all that it may rest on has been confirmed.
  bool NeedsConfirming(const absl::Status& status) const;
  void Send(absl::Status status);
  void CheckOnWait();
  // Adds the shards that are down.
  std::string WithTrouble(const std::string& text) const;

  Daemon& daemon_;
  const std::shared_ptr<Caller> caller_;
  Arrival arrival_;
  const Method method_;
  const uint64_t tensor_bytes_;
  CallId id_;
  uint64_t origin_ = 0;
  Shard shard_;
  const absl::Time began_;
  absl::Time deadline_;
  absl::Time next_notice_;

  const char* subject_kind_ = nullptr;
  std::string subject_name_;
  bool is_preview_ = false;
  std::atomic<int64_t>* waiters_ = nullptr;  // Those that it counts among.
  std::shared_ptr<HostedModel> model_;
  Split split_;
  wire::PayloadReader payload_;
  Charge reservation_;
  std::shared_ptr<Reply> reply_;
  std::optional<Wait> wait_;
  Alarm alarm_;
  const uint64_t generation_;  // The member's, when the call began.
  bool is_confirmed_ = false;
  bool ended_ = false;
  bool is_sent_ = false;  // Or never will be.
};

}  // namespace gradpool::server
