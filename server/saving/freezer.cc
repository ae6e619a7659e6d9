#include "server/saving/freezer.h"

#include <memory>
#include <utility>
#include <vector>

#include "base/text/text.h"

namespace gradpool::server {

Engine::OnFrozen Freezer::Expect(const std::string& model) { return SetterOf(models_[model]); }

std::function<void(SavedAccumulator)> Freezer::ExpectAccumulator(const std::string& name) {
  return SetterOf(accumulators_[name]);
}

absl::StatusOr<std::string> Freezer::Write(checkpoint::Folder& folder, int64_t number,
                                           const KeepWaiting& keep_waiting) {
  std::vector<std::shared_ptr<const void>> holds;
  checkpoint::Contents contents;
  for (auto& [name, future] : std::exchange(models_, {})) {
    absl::StatusOr<FrozenModel> frozen = AwaitFuture(future, keep_waiting);
    if (!frozen.ok()) return WithContext(frozen.status(), "model " + Quote(name));
    holds.push_back(std::move(frozen->hold));
    SavedModel& saved = contents.models[name] = std::move(frozen->saved);
    const auto blocking = [&](std::function<void(FrozenModel::OnRows)>& ask) {
      return [ask = std::move(ask), &keep_waiting] {
        std::future<absl::StatusOr<std::optional<TableRows>>> batch;
        ask(SetterOf(batch));
        return AwaitFuture(batch, keep_waiting);
      };
    };
    for (auto& [table, ask] : frozen->tables) saved.tables[table] = blocking(ask);
    for (auto& [table, ask] : frozen->increments) saved.increments[table].batches = blocking(ask);
  }
  for (auto& [name, future] : std::exchange(accumulators_, {})) {
    GP_ASSIGN_OR_RETURN(contents.accumulators[name], AwaitFuture(future, keep_waiting));
  }
  return folder.WritePart(number, std::move(contents));
}

}  // namespace gradpool::server
