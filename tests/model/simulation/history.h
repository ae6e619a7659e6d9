// One random history: its dice, its log, and its first failure.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace gradpool::simulation {

// How often each kind of event has come about.
using Tally = std::map<std::string, int64_t>;

class History {
 public:
  History(uint64_t seed, Tally& tally) : random_(seed), tally_(tally) {}

  // The standard's distributions differ between libraries, and a seed must not.
  int64_t Between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool Percent(int chance) { return Between(1, 100) <= chance; }
  template <typename T>
  T& OneOf(std::vector<T>& choices) {
    return choices[random_() % choices.size()];
  }
  // Calls one of a world's methods, each with a chance in proportion to its number.
  template <typename World>
  void Act(World& world, std::initializer_list<std::pair<int, void (World::*)()>> actions) {
    int total = 0;
    for (const auto& action : actions) total += action.first;
    int64_t roll = Between(1, total);
    for (const auto& [chance, action] : actions) {
      if (roll <= chance) return (world.*action)();
      roll -= chance;
    }
  }

  void Log(const std::string& line);
  // Logs an event that the histories must reach for their passing to mean anything.
  void Reached(const std::string& event);

  // Nothing is logged after the first failure.
  void Fail(const std::string& why);
  void Expect(bool holds, const char* promise);
  void ExpectSame(const std::string& actual, const std::string& expected, const std::string& what);

  bool failed() const { return failed_; }
  const std::string& log() const { return log_; }

 private:
  std::mt19937_64 random_;
  Tally& tally_;
  std::string log_;
  bool failed_ = false;
};

// Plays the seeds from 1 to `count`, and fails the test with the first history that fails, or if
// one of `events` is rare. GRADPOOL_SEED=N plays and prints that one alone, and
// GRADPOOL_HISTORIES=N replaces the count.
void PlayHistories(uint64_t count, const std::function<void(History&)>& play,
                   const std::vector<std::string>& events);

}  // namespace gradpool::simulation
