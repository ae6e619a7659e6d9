#include "server/saving/freezer.h"

#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "base/memory/out_of_memory.h"
#include "base/text/text.h"

namespace gradpool::server {
namespace {

constexpr auto kAskEvery = std::chrono::milliseconds(20);

// A callback that fulfils `future`.
template <typename T>
auto SetterOf(std::future<T>& future) {
  const auto promise = std::make_shared<std::promise<T>>();
  future = promise->get_future();
  return [promise](auto value) { promise->set_value(std::move(value)); };
}

template <typename T>
absl::StatusOr<T> Await(std::future<absl::StatusOr<T>>& future, const KeepWaiting& keep_waiting) {
  do {
    GP_RETURN_IF_ERROR(keep_waiting());
  } while (future.wait_for(kAskEvery) != std::future_status::ready);
  try {
    return future.get();
  } catch (const std::future_error&) {
    return OutOfMemory();  // The task that had the callback was given up.
  }
}

}  // namespace

Engine::OnFrozen Freezer::Expect(const std::string& model) { return SetterOf(models_[model]); }

std::function<void(SavedAccumulator)> Freezer::ExpectAccumulator(const std::string& name) {
  return SetterOf(accumulators_[name]);
}

absl::StatusOr<std::string> Freezer::Write(checkpoint::Folder& folder, int64_t number,
                                           const KeepWaiting& keep_waiting) {
  std::vector<std::shared_ptr<const void>> holds;
  checkpoint::Contents contents;
  for (auto& [name, future] : std::exchange(models_, {})) {
    absl::StatusOr<FrozenModel> frozen = Await(future, keep_waiting);
    if (!frozen.ok()) return WithContext(frozen.status(), "model " + Quote(name));
    holds.push_back(std::move(frozen->hold));
    SavedModel& saved = contents.models[name] = std::move(frozen->saved);
    for (auto& [table, ask] : frozen->tables) {
      saved.tables[table] = [ask = std::move(ask), &keep_waiting] {
        std::future<absl::StatusOr<std::optional<TableRows>>> batch;
        ask(SetterOf(batch));
        return Await(batch, keep_waiting);
      };
    }
  }
  for (auto& [name, future] : std::exchange(accumulators_, {})) {
    GP_ASSIGN_OR_RETURN(contents.accumulators[name], Await(future, keep_waiting));
  }
  return folder.WritePart(number, std::move(contents));
}

}  // namespace gradpool::server
