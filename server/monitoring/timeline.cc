#include "server/monitoring/timeline.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/status.h"
#include "base/text/characters.h"
#include "base/text/json_string.h"
#include "base/text/log.h"
#include "base/threads/clock.h"
#include "base/threads/event.h"
#include "base/threads/mutex.h"
#include "server/monitoring/timeline_file.h"

namespace gradpool::server {
namespace {

constexpr absl::Duration kWriteEvery = absl::Milliseconds(200);
constexpr size_t kMostQueued = 32'768;
constexpr size_t kBytesInAWrite = size_t{32} << 10;

// A push, or with no worker a step.
struct Span {
  std::shared_ptr<const std::string> model;
  std::string worker;
  int64_t step;
  int64_t accepted;  // Pushes.
  absl::Time began;
  absl::Time first_gradient;  // Of a step.
  absl::Time ended;
};

// Writes spans as events of Chrome's trace format. A model is a process there, and its steps and
// each of its workers are threads.
class TraceWriter {
 public:
  TraceWriter(TimelineFile file, uint64_t most_bytes)
      : file_(std::move(file)), most_bytes_(most_bytes) {}

  void Write(const std::vector<Span>& spans, int64_t dropped) {
    for (const Span& span : spans) {
      Add(span);
      if (events_.size() >= kBytesInAWrite) Flush();
    }
    if (dropped > 0) {
      AddEvent(R"("ph":"i","s":"g","pid":0,"tid":0,"ts":%d,"name":"%d events were dropped")",
               Microseconds(MonotonicNow()), dropped);
    }
    if (!events_.empty()) Flush();
  }

 private:
  struct Track {
    int64_t process = 0;
    int64_t thread = 0;
    int64_t busy_until = 0;  // The spans of a track must not overlap.
  };

  int64_t Microseconds(absl::Time time) const { return absl::ToUnixMicros(time + to_date_); }

  template <typename... Args>
  void AddEvent(const absl::FormatSpec<Args...>& format, const Args&... args) {
    events_ += ",\n{" + absl::StrFormat(format, args...) + "}";
  }

  void AddName(const char* kind, const Track& track, const std::string& name) {
    AddEvent(R"("ph":"M","pid":%d,"tid":%d,"name":"%s","args":{"name":%s})", track.process,
             track.thread, kind, JsonString(PlainOrQuoted(name)));
  }

  Track& TrackOf(const std::string& model, const std::string& worker) {
    const auto [entry, is_new] = tracks_.try_emplace({model, worker});
    Track& track = entry->second;
    if (!is_new) return track;
    track.thread = static_cast<int64_t>(tracks_.size());
    track.process = worker.empty() ? track.thread : TrackOf(model, "").process;
    if (worker.empty()) AddName("process_name", track, model);
    AddName("thread_name", track, worker.empty() ? "steps" : worker);
    return track;
  }

  void Add(const Span& span) {
    Track& track = TrackOf(*span.model, span.worker);
    const int64_t end = std::max(Microseconds(span.ended), track.busy_until);
    const auto add = [&](const char* name, absl::Time began) {
      const int64_t start = std::clamp(Microseconds(began), track.busy_until, end);
      AddEvent(
          R"("ph":"X","pid":%d,"tid":%d,"ts":%d,"dur":%d,"name":"%s","args":{"step":%d,"accepted":%d})",
          track.process, track.thread, start, end - start, name, span.step, span.accepted);
    };
    if (span.worker.empty()) {
      add("step", span.began);
      add("waiting for the rest", std::max(span.first_gradient, span.began));
    } else {
      add(span.accepted > 0 ? "push" : "stale push", span.began);
    }
    track.busy_until = end;
  }

  void Flush() {
    absl::Status status = file_.Append(std::exchange(events_, {}));
    const bool is_full = status.ok() && file_.size() >= most_bytes_;
    if (is_full) status = file_.StartAfresh();
    // Either way the file lacks the tracks' names, which are written again.
    if (is_full || !status.ok()) tracks_.clear();
    if (!status.ok() && !is_failing_) Log(LogLevel::kWarning, std::string(status.message()));
    is_failing_ = !status.ok();
  }

  TimelineFile file_;
  const uint64_t most_bytes_;
  const absl::Duration to_date_ = absl::Now() - MonotonicNow();
  std::map<std::pair<std::string, std::string>, Track> tracks_;
  std::string events_;
  bool is_failing_ = false;
};

}  // namespace

class Timeline::Queue {
 public:
  void Add(Span span) {
    MutexLock lock(mu_);
    if (spans_.size() < kMostQueued) {
      spans_.push_back(std::move(span));
    } else {
      ++dropped_;
    }
  }

  // Also how many were dropped since the last time.
  std::pair<std::vector<Span>, int64_t> Take() {
    MutexLock lock(mu_);
    return {std::exchange(spans_, {}), std::exchange(dropped_, 0)};
  }

  Event stop;

 private:
  Mutex mu_;
  std::vector<Span> spans_ ABSL_GUARDED_BY(mu_);
  int64_t dropped_ ABSL_GUARDED_BY(mu_) = 0;
};

class Timeline::Observer final : public ModelObserver {
 public:
  Observer(std::shared_ptr<Queue> queue, const std::string& model)
      : queue_(std::move(queue)), model_(std::make_shared<std::string>(model)) {}

  void OnPush(const std::string& worker, int64_t local_step, bool accepted, absl::Time began,
              absl::Time now) override {
    queue_->Add({model_, worker, local_step, accepted ? 1 : 0, began, now, now});
  }

  void OnStep(int64_t step, int64_t count, absl::Time began, absl::Time first_gradient,
              absl::Time now) override {
    queue_->Add({model_, "", step, count, began, first_gradient, now});
  }

 private:
  const std::shared_ptr<Queue> queue_;
  const std::shared_ptr<const std::string> model_;
};

Timeline::Timeline() : queue_(std::make_shared<Queue>()) {}

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Start(const std::string& path,
                                                          uint64_t most_bytes) {
  GP_ASSIGN_OR_RETURN(TimelineFile file, TimelineFile::Open(path));
  std::unique_ptr<Timeline> timeline(new Timeline);
  timeline->writer_ = std::thread(
      [queue = timeline->queue_, writer = TraceWriter(std::move(file), most_bytes)]() mutable {
        for (bool is_last = false; !is_last;) {
          is_last = queue->stop.WaitFor(kWriteEvery);
          const auto [spans, dropped] = queue->Take();
          writer.Write(spans, dropped);
        }
      });
  return timeline;
}

Timeline::~Timeline() {
  queue_->stop.Set();
  writer_.join();
}

std::shared_ptr<ModelObserver> Timeline::Observe(const std::string& model) const {
  return std::make_shared<Observer>(queue_, model);
}

}  // namespace gradpool::server
