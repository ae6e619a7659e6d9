#include "client/fragments.h"

#include <algorithm>
#include <utility>

namespace gradpool::client {

Fragments::Fragments(const ModelSpec& spec, const std::vector<std::string>& names, int64_t count)
    : names_(count), progress_(count) {
  std::vector<std::pair<int64_t, std::string>> trained;
  for (const std::string& name : names) {
    if (spec.buffers.contains(name)) {
      names_.front().push_back(name);
    } else {
      trained.emplace_back(spec.variables.at(name).size() + 1, name);
    }
  }
  std::ranges::sort(trained, std::greater());
  std::vector<int64_t> sizes(count);
  for (auto& [size, name] : trained) {
    const auto smallest = std::ranges::min_element(sizes);
    *smallest += size;
    names_[smallest - sizes.begin()].push_back(std::move(name));
  }
}

bool Fragments::empty() const {
  return std::ranges::all_of(progress_, [](const Progress& one) { return one.steps == 0; });
}

double Fragments::MeanUnmerged() const {
  int64_t steps = sent_.steps;
  for (const Progress& progress : progress_) steps += progress.steps;
  return static_cast<double>(steps) / static_cast<double>(count());
}

void Fragments::Add(double weight, Hand& hand) {
  for (Progress& progress : progress_) progress = {progress.weight + weight, progress.steps + 1};
  unsent_.Take(hand);
}

Fragments::Progress Fragments::Send(int64_t step, Stash& completed) {
  travelling_ = step % count();
  if (!unsent_.empty()) {
    Unmerged& latest = unmerged_.emplace_back();
    latest.batches.Take(unsent_);
    for (int64_t fragment = 0; fragment < count(); ++fragment) latest.lacking.insert(fragment);
  }
  std::erase_if(unmerged_, [&](Unmerged& some) {
    const bool is_last = some.lacking == std::set{travelling_};
    if (is_last) completed.Take(some.batches);
    return is_last;
  });
  return sent_ = std::exchange(progress_[travelling_], {});
}

void Fragments::Land(bool has_counted, Stash& completed) {
  const Progress sent = std::exchange(sent_, {});
  if (has_counted) {
    for (Unmerged& some : unmerged_) some.lacking.erase(travelling_);
    return;
  }
  Progress& progress = progress_[travelling_];
  progress = {progress.weight + sent.weight, progress.steps + sent.steps};
  if (completed.empty()) return;
  unmerged_.emplace_front().batches.Take(completed);
  unmerged_.front().lacking = {travelling_};
}

void Fragments::Clear() {
  std::ranges::fill(progress_, Progress());
  sent_ = {};
  unmerged_.clear();
  Stash().Take(unsent_);
}

}  // namespace gradpool::client
