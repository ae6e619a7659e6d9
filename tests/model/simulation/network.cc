#include "tests/model/simulation/network.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace gradpool::simulation {

void Network::Call(uint64_t lane_id, const std::string& text, bool has_payload, Handler handler) {
  Lane& lane = lanes_[lane_id];
  lane.id = {.lane = lane_id, .sequence = lane.id.sequence + 1};
  lane.has_payload = has_payload;
  lane.handler = std::make_shared<Handler>(std::move(handler));
  history_.Log(absl::StrCat("call ", lane_id, ".", lane.id.sequence, " is sent: ", text));
  Attempt(lane);
}

void Network::Retry() {
  if (lanes_.empty()) return;
  Lane& lane = std::next(lanes_.begin(), history_.Between(0, std::ssize(lanes_) - 1))->second;
  if (lane.handler == nullptr) return;
  ++lane.id.attempt;
  Attempt(lane);
}

void Network::Attempt(const Lane& lane) {
  const CallId& id = lane.id;
  const Message whole = {
      {id, absl::StrCat("call ", id.lane, ".", id.sequence, " attempt ", id.attempt)},
      lane.handler};
  if (lane.has_payload && history_.Percent(30)) {
    Message header = whole;
    header.arrival.is_preview = true;
    Deliver(std::move(header));
    if (history_.Percent(30)) return history_.Reached("a push is cut after its header");
  }
  if (history_.Percent(8)) delayed_.push_back(whole);  // A duplicate.
  history_.Percent(80) ? Deliver(whole) : delayed_.push_back(whole);
}

void Network::DeliverLate() {
  if (delayed_.empty()) return;
  std::swap(history_.OneOf(delayed_), delayed_.back());
  Message message = std::move(delayed_.back());
  delayed_.pop_back();
  Deliver(std::move(message));
}

void Network::Deliver(Message message) {
  Arrival& arrival = message.arrival;
  auto& newest = lanes_[arrival.id.lane].newest_arrival;
  const std::pair position(arrival.id.sequence, arrival.id.attempt);
  arrival.is_overtaken = position < newest;
  newest = std::max(newest, position);
  history_.Log(arrival.name + (arrival.is_preview ? " shows its header" : " arrives"));
  (*message.handler)(arrival);
}

void Network::Forget(const std::function<bool(const CallId&)>& keep) {
  delayed_.clear();
  for (auto& [id, lane] : lanes_) {
    if (!keep(lane.id)) lane.handler = nullptr;
  }
}

Answer Once::Expected(History& history, const Arrival& arrival, const Answer& actual,
                      const std::function<Answer()>& decide) {
  if (arrival.is_overtaken && actual.code == absl::StatusCode::kAborted) {
    history.Reached("an overtaken call is turned away");
    return actual;
  }
  if (decided_) {
    history.Reached("a call is repeated");
    return *decided_;
  }
  Answer answer = decide();
  if (!answer.undecided) decided_ = answer;
  return answer;
}

}  // namespace gradpool::simulation
