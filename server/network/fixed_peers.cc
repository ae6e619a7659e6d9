#include "server/network/fixed_peers.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "base/threads/mutex.h"
#include "base/version.h"
#include "gradpool/v1/cluster.pb.h"
#include "wire/frames/frame.h"
#include "wire/network/channel.h"
#include "wire/network/client_streams.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kPingEvery = absl::Milliseconds(500);
// Between attempts to connect, and between looks at whether to stop.
constexpr absl::Duration kPause = absl::Milliseconds(50);
constexpr absl::Duration kTimeToBeMet = absl::Milliseconds(10);
constexpr absl::Duration kLongestFlush = absl::Seconds(1);
// Shards that start together are out of reach for a moment, and that is no news.
constexpr absl::Duration kReportSilenceAfter = absl::Seconds(10);
constexpr int kGrowthBetweenReports = 3;  // So they come after 10 s, 30 s, 90 s and so on.
constexpr size_t kBatchBytes = 1 << 20;
constexpr size_t kLongestReason = 300;

}  // namespace

// Both directions between this shard and one other.
class FixedPeers::Peer {
 public:
  Peer(FixedPeers& peers, int shard)
      : peers_(peers), shard_(shard), last_answer_(MonotonicNow()), last_request_(last_answer_) {}
  ~Peer() { Join(); }

  void Start() {
    thread_ = std::thread([this] { Run(); });
  }

  void StopBy(absl::Time deadline) {
    MutexLock lock(mu_);
    stop_by_ = std::min(stop_by_, deadline);
    changed_.NotifyAll();
  }

  void Join() {
    StopBy(MonotonicNow() + kLongestFlush);
    if (thread_.joinable()) thread_.join();
  }

  void Send(const v1::Note& note) {
    MutexLock lock(mu_);
    outbox_.push_back(note);
    changed_.NotifyAll();
  }

  // Whether the notes were taken.
  bool Receive(const v1::NotesRequest& request) {
    MutexLock in_order(receiving_);
    if (request.boot() != boot_) {
      // It may be a stray process. Only an answer from the shard's address tells.
      MutexLock lock(mu_);
      next_ping_ = absl::InfinitePast();
      changed_.NotifyAll();
      return false;
    }
    for (uint64_t number = request.notes_before(); const v1::Note& note : request.notes()) {
      if (number++ < received_) continue;
      received_ = number;
      peers_.listeners_.on_note(shard_, note);
    }
    MutexLock lock(mu_);
    last_request_ = MonotonicNow();
    return true;
  }

  std::string Trouble(absl::Duration silence, absl::Time since) const {
    MutexLock lock(mu_);
    const absl::Duration silent =
        MonotonicNow() - std::max(std::min(last_answer_, last_request_), since);
    if (silent < silence) return "";
    std::string why = last_failure_;
    if (why.empty() && last_request_ < last_answer_ - 2 * kPingEvery)
      why = "it cannot reach this shard";
    return absl::StrFormat("%s has not answered for %s%s", peers_.NameOf(shard_),
                           FormatSeconds(silent), why.empty() ? "" : " (" + why + ")");
  }

 private:
  // This process answers at the shard's address.
  void Meet(uint64_t boot) {
    if (boot == boot_) return;
    MutexLock in_order(receiving_);
    received_ = 0;
    if (boot_.exchange(boot) != 0) peers_.listeners_.on_restart(shard_);
  }

  bool IsOver() const {
    MutexLock lock(mu_);
    return stop_by_ != absl::InfiniteFuture() && (outbox_.empty() || MonotonicNow() >= stop_by_);
  }

  void Run() {
    const ServerOptions& options = peers_.options_;
    const auto channel =
        wire::Dial(*wire::Address::Parse(options.shards[shard_]), peers_.credentials_);
    v1::NotesRequest request;
    request.set_from_shard(options.shard);
    request.set_to_shard(shard_);
    request.set_shards(options.shards.size());
    request.set_version(kVersion);
    request.set_boot(peers_.boot_);

    std::unique_ptr<wire::ClientStreams> streams;
    for (Fill(request); !IsOver(); Fill(request)) {
      if (!streams)
        streams = std::make_unique<wire::ClientStreams>(std::vector{channel}, kNotesMethod);
      const absl::Status status = Deliver(*streams, request);
      Record(status, request.notes_size());
      if (status.ok()) {
        request.set_notes_before(request.notes_before() + request.notes_size());
      } else if (absl::IsAborted(status)) {
        wire::ClientStreams::Pause(kTimeToBeMet);
      } else {
        streams.reset();
        wire::ClientStreams::Pause(kPause);
      }
    }
  }

  // Waits for notes, or until it is time for a ping.
  void Fill(v1::NotesRequest& request) {
    request.clear_notes();
    MutexLock lock(mu_);
    while (outbox_.empty() && stop_by_ == absl::InfiniteFuture() && MonotonicNow() < next_ping_) {
      changed_.WaitFor(mu_, next_ping_ - MonotonicNow());
    }
    size_t bytes = 0;
    for (auto note = outbox_.begin(); note != outbox_.end() && bytes < kBatchBytes; ++note) {
      bytes += note->ByteSizeLong();
      *request.add_notes() = *note;
    }
  }

  absl::Status Deliver(wire::ClientStreams& streams, const v1::NotesRequest& request) {
    using enum wire::ClientStreams::Event::Kind;
    for (bool sent = false; !IsOver();) {
      if (!sent && streams.is_writable()) {
        streams.Write(wire::MakeFrame(request));
        sent = true;
      }
      const wire::ClientStreams::Event event = streams.Next(kPause);
      // A frozen shard's connection may stay open for minutes.
      if (event.kind == kNothing) ReportSilence();
      if (event.kind == kBroken) return event.status;
      if (event.kind != kMessage) continue;
      v1::NotesResponse response;
      GP_RETURN_IF_ERROR(wire::ParseMessage(event.message, response));
      Meet(response.boot());
      return response.acknowledged()
                 ? absl::OkStatus()
                 : absl::AbortedError("it does not find this process at this shard's address");
    }
    return absl::CancelledError("this shard is stopping");
  }

  void Record(const absl::Status& status, int notes) {
    {
      MutexLock lock(mu_);
      last_failure_ = Shorten(std::string(status.message()), kLongestReason);
      if (status.ok()) {
        outbox_.erase(outbox_.begin(), outbox_.begin() + notes);
        last_answer_ = MonotonicNow();
        next_ping_ = last_answer_ + kPingEvery;
      }
    }
    ReportSilence();
  }

  void ReportSilence() {
    if (const std::string trouble = Trouble(report_after_, absl::InfinitePast());
        !trouble.empty()) {
      Log(LogLevel::kError, trouble);
      report_after_ *= kGrowthBetweenReports;
    } else if (report_after_ > kReportSilenceAfter &&
               Trouble(kReportSilenceAfter, absl::InfinitePast()).empty()) {
      Log(LogLevel::kWarning, peers_.NameOf(shard_) + " answers again");
      report_after_ = kReportSilenceAfter;
    }
  }

  FixedPeers& peers_;
  const int shard_;
  absl::Duration report_after_ = kReportSilenceAfter;  // Belongs to the thread.

  Mutex receiving_;                 // Before all others.
  std::atomic<uint64_t> boot_ = 0;  // The other process's. It changes only under `receiving_`.
  uint64_t received_ ABSL_GUARDED_BY(receiving_) = 0;

  mutable Mutex mu_;  // Innermost.
  CondVar changed_;
  std::deque<v1::Note> outbox_ ABSL_GUARDED_BY(mu_);  // Until they are acknowledged.
  absl::Time next_ping_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
  absl::Time last_answer_ ABSL_GUARDED_BY(mu_);
  absl::Time last_request_ ABSL_GUARDED_BY(mu_);
  std::string last_failure_ ABSL_GUARDED_BY(mu_);
  absl::Time stop_by_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
  std::thread thread_;
};

FixedPeers::FixedPeers(const ServerOptions& options, std::shared_ptr<wire::Credentials> credentials,
                       Listeners listeners)
    : options_(options),
      credentials_(std::move(credentials)),
      listeners_(std::move(listeners)),
      boot_(RandomId()) {
  for (int shard = 0; shard < std::ssize(options.shards); ++shard) {
    if ((shard == 0) != (options.shard == 0)) peers_[shard] = std::make_unique<Peer>(*this, shard);
  }
}

FixedPeers::~FixedPeers() { Stop(); }

void FixedPeers::Start() {
  for (const auto& [shard, peer] : peers_) peer->Start();
}

void FixedPeers::Stop() {
  for (const auto& [shard, peer] : peers_) peer->StopBy(MonotonicNow() + kLongestFlush);
  for (const auto& [shard, peer] : peers_) peer->Join();
}

void FixedPeers::Send(int shard, const v1::Note& note) { peers_.at(shard)->Send(note); }

absl::Status FixedPeers::Receive(const v1::NotesRequest& request, v1::NotesResponse& response) {
  const auto peer = peers_.find(static_cast<int>(request.from_shard()));
  if (peer == peers_.end() || request.shards() != options_.shards.size() ||
      std::cmp_not_equal(request.to_shard(), options_.shard)) {
    return Failure(
        absl::StatusCode::kOutOfRange,
        "it is shard %d of %d, and was taken for shard %d of %d; give every shard the same "
        "--shards",
        options_.shard, options_.shards.size(), request.to_shard(), request.shards());
  }
  if (request.version() != kVersion) {
    return FailedPrecondition("it runs gradpool %s, and not %s; all shards need the same version",
                              kVersion, Quote(request.version()));
  }
  response.set_boot(boot_);
  response.set_acknowledged(peer->second->Receive(request));
  return absl::OkStatus();
}

std::string FixedPeers::NameOf(int shard) const {
  return absl::StrFormat("shard %d at %s", shard, options_.shards[shard]);
}

std::string FixedPeers::FindTrouble(absl::Duration silence, absl::Time since) const {
  std::vector<std::string> troubles;
  for (const auto& [shard, peer] : peers_) {
    if (std::string trouble = peer->Trouble(silence, since); !trouble.empty()) {
      troubles.push_back(std::move(trouble));
    }
  }
  return absl::StrJoin(troubles, "; ");
}

}  // namespace gradpool::server
