#include "model/health/peer_watch.h"

#include <algorithm>
#include <utility>

namespace gradpool {
namespace {

constexpr double kFade = 0.999;  // A push.
constexpr int64_t kStepsAVoteLasts = 1000;
constexpr size_t kMostVotes = 4096;

// Of two, the lower, so that one bad worker cannot hide behind itself. Requires at least one.
double LowerMedian(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

void PeerWatch::Hear(const std::string& worker, double measure) {
  if (measure == 0) return;
  if (measure > factor_ * typical_) suspects_.push_back({worker, measure});
  ++heard_since_count_;
  if (!votes_.contains(worker)) {
    if (votes_.size() == kMostVotes) return;
    heard_since_count_ = kMostVotes;  // A new vote may move the median far.
  }
  Vote& vote = votes_[worker];
  vote = {std::max(measure, kFade * vote.peak), step_};
}

std::vector<PeerWatch::Outlier> PeerWatch::EndStep() {
  const double before = typical_;
  if (!suspects_.empty() || heard_since_count_ >= votes_.size()) CountVotes();
  ++step_;
  // A lone worker has only its own past to be compared with.
  const double typical = votes_.size() == 1 && before > 0 ? before : typical_;
  std::erase_if(suspects_, [&](const Outlier& push) { return push.measure <= factor_ * typical; });
  for (Outlier& push : suspects_) push.typical = typical;
  return std::exchange(suspects_, {});
}

void PeerWatch::CountVotes() {
  heard_since_count_ = 0;
  absl::erase_if(votes_,
                 [&](const auto& vote) { return vote.second.step + kStepsAVoteLasts < step_; });
  std::vector<double> peaks;
  peaks.reserve(votes_.size());
  for (const auto& [worker, vote] : votes_) peaks.push_back(vote.peak);
  if (!peaks.empty()) typical_ = LowerMedian(std::move(peaks));
}

}  // namespace gradpool
