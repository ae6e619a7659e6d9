// The way from clients to a server, on which calls are delayed, repeated, reordered and cut.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "accumulator/reply_cache.h"
#include "tests/model/simulation/answer.h"

namespace gradpool::simulation {

// One attempt at a call, as it reaches the server.
struct Arrival {
  CallId id;
  std::string name;
  bool is_preview = false;
  bool is_overtaken = false;  // A later attempt or call of its lane came first.
};

class Network {
 public:
  using Handler = std::function<void(const Arrival&)>;

  explicit Network(History& history) : history_(history) {}

  // Makes the next call of a lane. `handler` runs for each message of it that arrives.
  void Call(uint64_t lane, const std::string& text, bool has_payload, Handler handler);
  // Another attempt at some lane's latest call, whether or not that has been answered.
  void Retry();
  // One of the delayed messages arrives.
  void DeliverLate();
  // Loses all delayed messages, and gives up the calls for which `keep` is false.
  void Forget(const std::function<bool(const CallId&)>& keep);

 private:
  struct Message {
    Arrival arrival;
    std::shared_ptr<Handler> handler;
  };

  struct Lane {
    CallId id;
    bool has_payload = false;
    std::shared_ptr<Handler> handler;
    std::pair<uint64_t, uint32_t> newest_arrival;
  };

  void Attempt(const Lane& lane);
  void Deliver(Message message);

  History& history_;
  std::map<uint64_t, Lane> lanes_;
  std::vector<Message> delayed_;
};

// The promise Once: the first attempt to be decided has the call's whole effect, and every other
// gets its answer. One that was overtaken may be turned away instead.
class Once {
 public:
  // What gradpool should have said in place of `actual`. `decide` asks the reference.
  Answer Expected(History& history, const Arrival& arrival, const Answer& actual,
                  const std::function<Answer()>& decide);

 private:
  std::optional<Answer> decided_;
};

}  // namespace gradpool::simulation
