#include "server/calls/call.h"

#include <algorithm>
#include <utility>

#include "base/memory/out_of_memory.h"
#include "base/retry.h"
#include "base/text/text.h"
#include "base/threads/strand.h"
#include "model/sizes.h"
#include "server/calls/handlers.h"
#include "server/calls/routing.h"
#include "server/network/links.h"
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

// NaN counts as 0.
absl::Duration Seconds(double seconds) { return absl::Seconds(seconds > 0 ? seconds : 0); }

}  // namespace

const std::string* ModelToSplit(const v1::AnyRequest& request) {
  using Any = v1::AnyRequest;
  switch (request.method_case()) {
    case Any::kOpenModel:
      return request.open_model().has_spec() ? &request.open_model().name() : nullptr;
    case Any::kPush:
      return &request.push().name();
    case Any::kPull:
      return &request.pull().name();
    case Any::kStep:
      return &request.step().push().name();
    case Any::kLookup:
      return &request.lookup().name();
    case Any::kImportRows:
      return &request.import_rows().name();
    case Any::kExportRows:
      return &request.export_rows().name();
    case Any::kTakeGradient:
      return &request.take_gradient().name();
    case Any::kAssign:
      return &request.assign().name();
    case Any::kEdit:
      return &request.edit().name();
    case Any::kGetState:
      return &request.get_state().name();
    case Any::kLoadState:
      return &request.load_state().name();
    default:
      return nullptr;
  }
}

Call::Call(Host& host, std::shared_ptr<Caller> caller, Arrival arrival)
    : host_(host),
      caller_(std::move(caller)),
      arrival_(std::move(arrival)),
      tensor_bytes_(SaturatingAdd(arrival_.payload_size, wire::UnpackedBytes(arrival_.request))),
      began_(host.runtime.clock.Now()),
      next_notice_(began_ + host.options.notice_every),
      alarm_(host.runtime.clock) {
  const v1::Call& call = *wire::CallOf(arrival_.request);
  id_ = {call.lane(), call.sequence(), call.attempt(), Seconds(call.silence_seconds())};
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
  if (const absl::Status status = CountAsWaiter(); !status.ok()) return End(status);
  if (!payload_has_come) {
    is_preview_ = true;
    payload_ = wire::PayloadReader(nullptr, arrival_.payload_size);
    return RunHandler();
  }
  if (!is_split()) return Proceed();
  // Parts wait for memory in the order of the shards, or two calls could each hold what the other
  // needs. This one did not wait its turn, and is here already.
  MemoryBudget& budget = host_.runtime.budget;
  // Only unpacking takes memory that is not in use already.
  if (tensor_bytes_ > arrival_.payload_size) {
    if (const absl::Status status = budget.CheckCouldReserve(tensor_bytes_); !status.ok())
      return End(status);
  }
  reservation_ = budget.Hold(tensor_bytes_);
  caller_->ReceivePayload();
}

absl::Status Call::CountAsWaiter() {
  if (!MayWait(request()) || host_.follower != nullptr) return absl::OkStatus();
  waiters_ = IsReader() ? &host_.waiting_readers : &host_.waiters;
  // A retry is let through: its first attempt may have counted, and it must be told so.
  if (++*waiters_ <= host_.options.max_waiters || id_.attempt > 0) return absl::OkStatus();
  return Failure(absl::StatusCode::kResourceExhausted,
                 "%d calls are waiting, which is the limit (--max-waiters)",
                 host_.options.max_waiters);
}

bool Call::IsReader() const {
  if (arrival_.access != Access::kFull) return true;
  if (!request().has_pull()) return false;
  const auto model = host_.registry.FindModel(request().pull().name());
  return !model.ok() || !(*model)->HasLease(request().pull().worker());
}

void Call::Proceed() {
  const uint64_t inline_size = arrival_.inline_size < kUnbudgetedBytes ? 0 : arrival_.inline_size;
  Reserve(SaturatingAdd(tensor_bytes_, inline_size), [this](Charge charge) {
    reservation_ = std::move(charge);
    caller_->ReceivePayload();
  });
}

void Call::Received(wire::PayloadReader payload) {
  host_.bytes_received += arrival_.payload_size;
  is_preview_ = false;
  payload_ = std::move(payload);
  RunHandler();
}

void Call::Suspend(Wait wait) {
  is_suspended_ = true;
  wait_ = std::move(wait);
  alarm_.NoLaterThan(std::min(std::max(deadline_, began_ + kShortestSplitTimeout), next_notice_));
}

void Call::Resume() {
  is_suspended_ = false;
  was_resumed_ = true;
  wait_.reset();
  RunHandler();
}

void Call::RunHandler() {
  const size_t bytes = MayBlock(request()) ? SIZE_MAX : is_preview_ ? 0 : tensor_bytes_;
  caller_->Post(
      [self = shared_from_this()] {
        if (self->ended_) return;
        // A preview may bring in a payload that was at hand, which the next run then needs.
        const bool was_preview = self->is_preview_;
        const absl::Status status = UnlessOutOfMemory([&] { return Route(self); });
        if (!status.ok()) self->End(status);
        if (!was_preview && !self->is_suspended_) self->payload_ = {};
      },
      bytes);
}

void Call::Reserve(uint64_t bytes, const std::function<void(Charge)>& then) {
  if (bytes < kUnbudgetedBytes) return then({});
  MemoryBudget& budget = host_.runtime.budget;
  if (auto charge = budget.TryReserve(bytes, "this call"); charge.ok())
    return then(*std::move(charge));

  const auto self = shared_from_this();
  const auto ticket = budget.Reserve(
      bytes,
      [self, then](absl::StatusOr<Charge> granted) {
        const auto charge = std::make_shared<absl::StatusOr<Charge>>(std::move(granted));
        self->Continue([self, then, charge] {
          self->wait_.reset();
          charge->ok() ? then(std::move(**charge)) : self->End(charge->status());
        });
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

void Call::CheckOnWait() {
  alarm_.Clear();
  if (!wait_) return;
  const absl::Time now = host_.runtime.clock.Now();
  if (now >= deadline_) {
    const std::string missing = WithTrouble(wait_->explain());
    // An answer that is on its way may itself be waiting for a shard that is down.
    if (wait_->cancel() || (is_split() && !host_.links->Trouble().empty())) {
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
    next_notice_ = now + host_.options.notice_every;
  }
  alarm_.NoLaterThan(std::min(deadline_, next_notice_));
}

std::string Call::WithTrouble(const std::string& text) const {
  const std::string trouble = host_.links != nullptr ? host_.links->Trouble() : "";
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

std::shared_ptr<Reply> Call::NewReply() const {
  return std::make_shared<Reply>(v1::AnyResponse(), wire::PayloadWriter(arrival_.reply_mode));
}

void Call::Answer(absl::StatusOr<std::shared_ptr<Reply>> reply) {
  Continue([this, reply = std::move(reply)] { End(reply); });
}

void Call::Continue(std::function<void()> task) {
  caller_->Post(
      [self = shared_from_this(), task = std::move(task)] {
        if (!self->ended_) task();
      },
      0);
}

void Call::End(absl::StatusOr<std::shared_ptr<Reply>> reply) {
  if (ended_) return;
  wait_.reset();
  if (IsRetryable(reply.status()) &&
      host_.pending_stop.Hold(
          [self = shared_from_this()](const absl::Status& answer) { self->Answer(answer); })) {
    return Await({[] { return true; }, [] { return "the server is writing its last checkpoint"; }});
  }
  Abandon();
  absl::Status status = reply.ok() ? (*reply)->payload.status() : reply.status();
  if (IsRetryable(status))
    status = Retryable({status.code(), WithTrouble(std::string(status.message()))});
  if (status.ok()) host_.bytes_sent += (*reply)->payload.size();
  status.ok() ? caller_->Send(std::move(reply)) : caller_->Send(Explained(status));
}

void Call::Abandon() {
  ended_ = true;
  if (wait_) std::exchange(wait_, std::nullopt)->cancel();
  alarm_.Clear();
  payload_ = {};
  reservation_.Release();
  if (split_.on_end) std::exchange(split_.on_end, nullptr)();
  split_.model = nullptr;
  if (waiters_ != nullptr) --*std::exchange(waiters_, nullptr);
  if (!OnlyReads(request())) host_.touched = true;
}

}  // namespace gradpool::server
