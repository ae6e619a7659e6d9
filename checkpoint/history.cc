#include "checkpoint/history.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string>

namespace gradpool::checkpoint {
namespace {

using List = std::vector<const Listed*>;  // Newest first, unless a function says otherwise.

// The newest of each of the latest periods is kept. With the one in progress, seven cover an hour
// or a day.
constexpr absl::Duration kPeriodLengths[] = {absl::Minutes(10), absl::Hours(4)};
constexpr size_t kPeriods = 7;
constexpr size_t kMostEndings = 8;
constexpr absl::Duration kSparesKeptFor = absl::Hours(24);

// Those that stand for the passing of training, and in which `model` was not diverging.
List RegularOnes(const List& all, const std::string& model) {
  List regular;
  for (const Listed* one : all) {
    if (!one->tag.empty() || one->IsDiverging(model)) continue;
    const bool is_repeated = !regular.empty() && regular.back()->steps == one->steps;
    if (!one->is_interim && !is_repeated) regular.push_back(one);
  }
  return regular;
}

List NewestOfEachPeriod(const List& list, absl::Duration length) {
  const auto period = [&](const Listed* one) {
    return absl::Floor(one->written - one->since, length);
  };
  List newest;
  for (const Listed* one : list) {
    if (newest.size() == kPeriods) break;
    if (newest.empty() || period(newest.back()) != period(one)) newest.push_back(one);
  }
  return newest;
}

bool HasEnded(const std::string& name, const Listed& before, const Listed& after) {
  const auto later = after.steps.find(name);
  if (later == after.steps.end() || later->second < before.steps.at(name)) return true;
  // Its successor may have overtaken it.
  return before.origins.contains(name) && after.origins.contains(name) &&
         before.origins.at(name) != after.origins.at(name);
}

// The last ones before something was deleted or went back, by the steps at stake, most first.
List Endings(const List& all) {
  std::multimap<int64_t, const Listed*, std::greater<>> by_steps;
  for (size_t i = 1; i < all.size() && all[i - 1]->written > all[0]->written - kSparesKeptFor;
       ++i) {
    int64_t most = 0;
    for (const auto& [name, step] : all[i]->steps) {
      if (HasEnded(name, *all[i], *all[i - 1])) most = std::max(most, step);
    }
    if (most > 0) by_steps.emplace(most, all[i]);
  }
  List endings;
  for (const auto& [steps, one] : by_steps) {
    if (endings.size() < kMostEndings) endings.push_back(one);
  }
  return endings;
}

// The bytes of `one` that are in `files` too.
uint64_t SharedBytes(const Listed& one, const FileSizes& files) {
  uint64_t shared = 0;
  for (const auto& [inode, bytes] : one.files) shared += files.contains(inode) ? bytes : 0;
  return shared;
}

// If the newest shares files with others, the last that damage to those would leave sound.
List Independent(const List& all) {
  const auto shares = [&](const Listed* one) { return SharedBytes(*one, all.front()->files) > 0; };
  const auto first = std::find_if_not(all.begin() + 1, all.end(), shares);
  if (first == all.begin() + 1 || first == all.end()) return {};
  // A table that never changes would otherwise keep it, and the rows deleted since, for good.
  return (*first)->written > all.front()->written - kSparesKeptFor ? List{*first} : List();
}

// Appends the first of each list, then the second of each, and so on up to `count`.
void Interleave(const std::vector<List>& lists, size_t count, List& out) {
  for (size_t place = 0, added = 1; place < count && added > 0; ++place) {
    added = 0;
    for (const List& list : lists) {
      if (place >= list.size()) continue;
      out.push_back(list[place]);
      ++added;
    }
  }
}

// Those that are worth keeping, the most valuable first. Some come more than once.
List ByValue(const List& all, int64_t newest) {
  // Each model that has diverged has a history of its own, which ends where it began to.
  std::set<std::string> diverged;
  List untagged;
  for (const Listed* one : all) {
    diverged.insert(one->diverging.begin(), one->diverging.end());
    if (one->tag.empty()) untagged.push_back(one);
  }
  std::vector<List> histories;
  List by_value;
  for (const std::string& model : diverged) {
    histories.push_back(RegularOnes(all, model));
    const auto sound = std::ranges::find_if(all, [&](const Listed* one) {
      return one->steps.contains(model) && !one->IsDiverging(model);
    });
    if (sound != all.end()) by_value.push_back(*sound);
  }
  histories.push_back(RegularOnes(all, ""));
  std::vector<List> periods;
  for (const List& history : histories) {
    for (const absl::Duration length : kPeriodLengths)
      periods.push_back(NewestOfEachPeriod(history, length));
  }
  const List endings = Endings(all);

  Interleave({endings}, 1, by_value);
  Interleave(histories, newest, by_value);
  Interleave({untagged}, newest, by_value);
  Interleave({Independent(all)}, 1, by_value);
  Interleave(periods, kPeriods, by_value);
  Interleave({endings}, kMostEndings, by_value);
  return by_value;
}

}  // namespace

std::set<int64_t> ChooseKept(const std::vector<Listed>& all, const Retention& retention) {
  std::set<int64_t> kept;
  List readable;
  for (const Listed& one : all) {
    if (!one.manifest.ok() || !one.tag.empty()) kept.insert(one.number);
    if (one.manifest.ok()) readable.push_back(&one);
  }
  if (readable.empty()) return kept;
  List by_value = ByValue(readable, retention.newest);
  by_value.insert(by_value.begin(), readable.front());
  int64_t owed = retention.at_least - (readable.front()->tag.empty() ? 0 : 1);
  uint64_t bytes = 0;
  FileSizes files;
  for (const Listed* one : by_value) {
    const uint64_t more = one->bytes - SharedBytes(*one, files);
    const bool fits = owed > 0 || bytes + more <= retention.bytes;
    if (!fits || !kept.insert(one->number).second) continue;
    bytes += more;
    files.insert(one->files.begin(), one->files.end());
    --owed;
  }
  return kept;
}

}  // namespace gradpool::checkpoint
