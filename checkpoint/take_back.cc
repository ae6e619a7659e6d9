#include "checkpoint/take_back.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "base/text/text.h"

namespace gradpool::checkpoint {

absl::StatusOr<Listed> ChooseSource(const std::vector<Listed>& all, const Wish& wish) {
  Steps everything;
  std::vector<std::string> having_it;
  const bool is_chosen = wish.number || !wish.tag.empty();
  for (const Listed& one : all) {
    everything.insert(one.steps.begin(), one.steps.end());
    if (!one.steps.contains(wish.name)) continue;
    having_it.push_back(absl::StrCat(one.number, one.tag.empty() ? "" : " " + Quote(one.tag)));
    if (wish.number.value_or(one.number) != one.number) continue;
    if (!wish.tag.empty() && wish.tag != one.tag) continue;
    if (is_chosen || !one.IsDiverging(wish.name)) return one;
  }
  if (having_it.empty()) {
    return Failure(absl::StatusCode::kNotFound, "no checkpoint has it; they have %s",
                   QuoteKeys(everything));
  }
  return Failure(absl::StatusCode::kNotFound, "%s; the checkpoints that have it are %s",
                 is_chosen ? "no checkpoint with that number or tag has it"
                           : "it was diverging in every checkpoint, so choose one by its number",
                 absl::StrJoin(having_it, ", "));
}

absl::StatusOr<Listed> TakeBack(Folder& folder, const Wish& wish) {
  GP_ASSIGN_OR_RETURN(const std::vector<Listed> all, folder.List());
  GP_ASSIGN_OR_RETURN(Listed source, ChooseSource(all, wish));
  GP_ASSIGN_OR_RETURN(const std::string newest, all.front().manifest);
  GP_ASSIGN_OR_RETURN(Contents contents, folder.Read(all.front().number, newest));
  contents.models.erase(wish.name);
  contents.accumulators.erase(wish.name);
  GP_ASSIGN_OR_RETURN(Contents earlier, folder.Read(source.number, *source.manifest, wish.name));
  contents.models.merge(earlier.models);
  contents.accumulators.merge(earlier.accumulators);

  GP_ASSIGN_OR_RETURN(const int64_t number, folder.NextNumber());
  GP_ASSIGN_OR_RETURN(const std::string receipt, folder.WritePart(number, std::move(contents)));
  GP_RETURN_IF_ERROR(folder.Commit(number, {receipt}, "", /*is_interim=*/true).status());
  return source;
}

}  // namespace gradpool::checkpoint
