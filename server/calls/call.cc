#include "server/calls/call.h"

#include <algorithm>
#include <utility>

#include "absl/strings/strip.h"
#include "base/memory/out_of_memory.h"
#include "base/retry.h"
#include "base/text/text.h"
#include "base/threads/strand.h"
#include "model/sizes.h"
#include "server/calls/methods.h"
#include "server/calls/routing.h"
#include "server/failover/member.h"
#include "wire/frames/gradients.h"
#include "wire/messages/any_request.h"

namespace gradpool::server {
namespace {

// Less than this takes no place in the queue for memory, so that a full server still answers.
constexpr uint64_t kUnbudgetedBytes = 64 << 10;
// While an answer is being computed past the deadline, the client is told this often to hold on.
constexpr absl::Duration kOverdueNoticeEvery = absl::Milliseconds(200);

// Even a call that may not wait needs time for its parts to meet.
constexpr absl::Duration kShortestSplitTimeout = absl::Milliseconds(400);

constexpr uint64_t kReadersLaneBit = uint64_t{1} << 63;

// NaN counts as 0.
absl::Duration Seconds(double seconds) { return absl::Seconds(seconds > 0 ? seconds : 0); }

}  // namespace

Call::Call(Daemon& daemon, std::shared_ptr<Caller> caller, Arrival arrival)
    : daemon_(daemon),
      caller_(std::move(caller)),
      arrival_(std::move(arrival)),
      method_(MethodOf(arrival_.request)),
      tensor_bytes_(SaturatingAdd(arrival_.payload_size, wire::UnpackedBytes(arrival_.request))),
      began_(daemon.runtime.clock.Now()),
      next_notice_(began_ + daemon.options.notice_every),
      reply_(std::make_shared<Reply>(v1::AnyResponse(), wire::PayloadWriter(arrival_.reply_mode))),
      alarm_(daemon.runtime.clock),
      generation_(daemon.member != nullptr ? daemon.member->generation() : 0) {
  const v1::Call& call = *wire::CallOf(arrival_.request);
  id_ = {call.lane(), call.sequence(), call.attempt(), Seconds(call.silence_seconds()),
         method_.Is(Method::kRemembered)};
  // Whoever names a lane ends the call that is on it, so readers have lanes of their own.
  if (id_.lane != 0) {
    id_.lane = is_reader() ? id_.lane | kReadersLaneBit
                           : std::max<uint64_t>(id_.lane & ~kReadersLaneBit, 1);
  }
  origin_ = call.origin();
  shard_ = {static_cast<int>(call.shard()), static_cast<int>(std::max(call.shards(), 1U))};
  deadline_ = began_ + arrival_.transport_timeout;
  if (call.has_timeout_seconds()) {
    deadline_ = std::min(deadline_, began_ + Seconds(call.timeout_seconds()));
  }
}

void Call::Start(bool payload_has_come) {
  alarm_.OnRing([weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->caller_->Post([self] { self->CheckOnWait(); }, 0);
  });
  if (const absl::Status status = CheckAccess(); !status.ok()) return End(status);
  if (const absl::Status status = CountAsWaiter(); !status.ok()) return End(status);
  if (!payload_has_come) {
    is_preview_ = true;
    payload_ = wire::PayloadReader(nullptr, arrival_.payload_size);
    return RunHandler();
  }
  if (!is_split()) return Proceed();
  // Parts wait for memory in the order of the shards, or two calls could each hold what the other
  // needs. This one did not wait its turn, and is here already.
  MemoryBudget& budget = daemon_.runtime.budget;
  // Only unpacking takes memory that is not in use already.
  if (tensor_bytes_ > arrival_.payload_size) {
    if (const absl::Status status = budget.CheckCouldReserve(tensor_bytes_); !status.ok())
      return End(status);
  }
  reservation_ = budget.Hold(tensor_bytes_);
  caller_->ReceivePayload();
}

absl::Status Call::CheckAccess() const {
  if (!is_reader() || method_.Is(Method::kForReaders)) return absl::OkStatus();
  if (method_.denial != nullptr) return ReadOnly(method_.denial);
  const auto* field = v1::AnyRequest::descriptor()->FindFieldByNumber(request().method_case());
  return ReadOnly(std::string(absl::StripSuffix(field->message_type()->name(), "Request")));
}

absl::Status Call::CountAsWaiter() {
  if (!method_.Is(Method::kWaits) || daemon_.shard.index != 0) return absl::OkStatus();
  bool is_worker = !is_reader();
  if (is_worker && request().has_pull()) {
    const auto model = daemon_.registry.FindModel(request().pull().name());
    is_worker = model.ok() && (*model)->Inspect([&](const Job& job) {
      const gradpool::Worker* puller = job.roster.Find(request().pull().worker());
      return puller != nullptr && puller->holds_lease;
    });
  }
  waiters_ = is_worker ? &daemon_.waiters : &daemon_.waiting_readers;
  // A retry is let through: its first attempt may have counted, and it must be told so.
  if (++*waiters_ <= daemon_.options.max_waiters || id_.attempt > 0) return absl::OkStatus();
  return Failure(absl::StatusCode::kResourceExhausted,
                 "%d calls are waiting, which is the limit (--max-waiters)",
                 daemon_.options.max_waiters);
}

void Call::Proceed() {
  wait_.reset();
  const uint64_t inline_size = arrival_.inline_size < kUnbudgetedBytes ? 0 : arrival_.inline_size;
  Reserve(SaturatingAdd(tensor_bytes_, inline_size), [this](Charge charge) {
    reservation_ = std::move(charge);
    caller_->ReceivePayload();
    return absl::OkStatus();
  });
}

void Call::Received(wire::PayloadReader payload) {
  daemon_.bytes_received += arrival_.payload_size;
  is_preview_ = false;
  payload_ = std::move(payload);
  RunHandler();
}

void Call::RunHandler() {
  // A preview may bring in a payload that was at hand, which the next run then needs.
  const auto route = [this, is_preview = is_preview_] {
    absl::Status status = Route(shared_from_this());
    if (!is_preview) payload_ = {};
    return status;
  };
  Run(route, is_preview_ ? 0 : tensor_bytes_);
}

void Call::Run(std::function<absl::Status()> handler, size_t bytes) {
  Continue(
      [this, handler = std::move(handler)] {
        wait_.reset();
        if (absl::Status status = UnlessOutOfMemory(std::cref(handler)); !status.ok())
          End(std::move(status));
      },
      method_.Is(Method::kBlocks) ? SIZE_MAX : bytes);
}

absl::Status Call::CheckCouldReserve(uint64_t bytes) const {
  if (bytes < kUnbudgetedBytes) return absl::OkStatus();
  return daemon_.runtime.budget.CheckCouldReserve(bytes);
}

void Call::CountReply(uint64_t bytes) {
  if (bytes >= kUnbudgetedBytes && bytes != reply_->charge.bytes())
    reply_->charge = daemon_.runtime.budget.Hold(bytes);
}

void Call::Reserve(uint64_t bytes, const std::function<absl::Status(Charge)>& then) {
  MemoryBudget& budget = daemon_.runtime.budget;
  absl::StatusOr<Charge> room =
      bytes < kUnbudgetedBytes ? Charge() : budget.TryReserve(bytes, "this call");
  if (room.ok()) {
    if (absl::Status status = then(*std::move(room)); !status.ok()) End(std::move(status));
    return;
  }
  const auto ticket = budget.Reserve(
      bytes,
      [self = shared_from_this(), then](absl::StatusOr<Charge> granted) {
        const auto charge = std::make_shared<absl::StatusOr<Charge>>(std::move(granted));
        self->Run(
            [then, charge] { return charge->ok() ? then(std::move(**charge)) : charge->status(); });
      },
      arrival_.is_on_slow_link);
  Await({[&budget, ticket] { return budget.Cancel(ticket); },
         [&budget, bytes] {
           const MemoryBudget::Usage usage = budget.usage();
           return absl::StrFormat(
               "the call needs %s of memory, and is one of %d in the queue for it; of the %s that "
               "--max-memory allows, %s is stored state and %s is in flight",
               FormatBytes(bytes), usage.waiting, FormatBytes(usage.limit),
               FormatBytes(usage.stored), FormatBytes(usage.in_flight));
         }});
}

void Call::Await(Wait wait) {
  wait_ = std::move(wait);
  alarm_.NoLaterThan(std::min(deadline_, next_notice_));
}

void Call::AwaitParts(Wait wait) {
  wait_ = std::move(wait);
  alarm_.NoLaterThan(std::min(std::max(deadline_, began_ + kShortestSplitTimeout), next_notice_));
}

void Call::CheckOnWait() {
  alarm_.Clear();
  if (!wait_) return;
  const absl::Time now = daemon_.runtime.clock.Now();
  if (now >= deadline_) {
    const std::string missing = WithTrouble(wait_->explain());
    // An answer that is on its way may itself be waiting for a daemon that is down.
    const bool is_cancelled = wait_->cancel();
    if (!is_cancelled && daemon_.member != nullptr && !WithTrouble("").empty()) {
      Conclude();
      return Send(Retryable(absl::UnavailableError("it is not known whether the call will count")));
    }
    if (is_cancelled || (is_split() && !daemon_.peers->Trouble().empty())) {
      return End(Failure(absl::StatusCode::kDeadlineExceeded, "timed out after %s: %s",
                         FormatSeconds(deadline_ - began_), missing));
    }
    caller_->SendNotice("");
    return alarm_.NoLaterThan(now + kOverdueNoticeEvery);
  }
  if (now >= next_notice_) {
    const absl::Status notice = Explained(absl::UnknownError(absl::StrFormat(
        "still waiting after %s: %s", FormatSeconds(now - began_), WithTrouble(wait_->explain()))));
    caller_->SendNotice(std::string(notice.message()));
    next_notice_ = now + daemon_.options.notice_every;
  }
  alarm_.NoLaterThan(std::min(deadline_, next_notice_));
}

std::string Call::WithTrouble(const std::string& text) const {
  std::string trouble = daemon_.peers->Trouble();
  if (trouble.empty() && daemon_.member != nullptr) trouble = daemon_.member->standing()->delay;
  return text + (trouble.empty() ? "" : "; " + trouble);
}

void Call::SetSubject(const char* kind, const std::string& name) {
  subject_kind_ = kind;
  subject_name_ = name;
}

absl::Status Call::Explained(const absl::Status& status) const {
  if (subject_kind_ == nullptr) return status;
  return WithContext(status, absl::StrFormat("%s %s", subject_kind_, Quote(subject_name_)));
}

void Call::Answer(const absl::Status& status) {
  Continue([this, status] { End(status); });
}

void Call::AnswerConfirmed(const absl::Status& status) {
  Continue([this, status] {
    is_confirmed_ = true;
    End(status);
  });
}

void Call::Continue(std::function<void()> task, size_t bytes) {
  caller_->Post(
      [self = shared_from_this(), task = std::move(task)] {
        if (!self->ended_) task();
      },
      bytes);
}

void Call::End(absl::Status status) {
  if (ended_) return;
  wait_.reset();
  if (IsRetryable(status) &&
      daemon_.pending_stop.Hold(std::bind_front(&Call::Answer, shared_from_this()))) {
    return Await({[] { return true; }, [] { return "the server is writing its last checkpoint"; }});
  }
  Conclude();
  if (!NeedsConfirming(status)) return Send(std::move(status));
  Await({[] { return false; }, [] { return "the answer is yet to be confirmed"; }});
  daemon_.member->WhenConfirmed(
      generation_, [self = shared_from_this(), status](const absl::Status& confirmed) {
        self->caller_->Post([=] { self->Send(confirmed.ok() ? status : confirmed); }, 0);
      });
}

bool Call::NeedsConfirming(const absl::Status& status) const {
  // A client needs shard 0's answer in any case, and Unavailable promises nothing.
  return daemon_.member != nullptr && daemon_.shard.index == 0 && !is_confirmed_ &&
         !method_.Is(Method::kUnconfirmed) && !absl::IsUnavailable(status) &&
         !absl::IsOutOfRange(status);
}

void Call::Send(absl::Status status) {
  if (std::exchange(is_sent_, true)) return;
  wait_.reset();
  alarm_.Clear();
  // After a failure the reply is left alone, since a strand may yet be writing it.
  if (status.ok()) status = reply_->payload.status();
  if (IsRetryable(status))
    status = Retryable({status.code(), WithTrouble(std::string(status.message()))});
  if (!status.ok()) return caller_->Send(Explained(status));
  v1::AnyResponse::GetReflection()->MutableMessage(
      &reply_->message, v1::AnyResponse::descriptor()->FindFieldByNumber(request().method_case()));
  daemon_.bytes_sent += reply_->payload.size();
  caller_->Send(std::move(reply_));
}

void Call::Abandon() {
  is_sent_ = true;
  Conclude();
}

void Call::Conclude() {
  ended_ = true;
  if (wait_) std::exchange(wait_, std::nullopt)->cancel();
  alarm_.Clear();
  payload_ = {};
  reservation_.Release();
  if (split_.on_end) std::exchange(split_.on_end, nullptr)();
  split_.decide = nullptr;
  model_ = nullptr;
  if (waiters_ != nullptr) --*std::exchange(waiters_, nullptr);
  if (!is_reader() && !method_.Is(Method::kChangesNothing)) daemon_.touched = true;
}

}  // namespace gradpool::server
