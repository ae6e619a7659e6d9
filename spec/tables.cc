#include "spec/tables.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "base/scramble.h"
#include "base/status.h"
#include "base/text/text.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

constexpr const char* kChangeableOptions[] = {"admit_after", "evict_after", "expire_after",
                                              "max_rows"};

template <typename Visit>
void ForEachOption(Visit visit) {
  visit("dim", &Table::dim);
  visit("dtype", &Table::dtype);
  visit("optimizer", &Table::optimizer);
  visit("init", &Table::init);
  visit("init_scale", &Table::init_scale);
  visit("seed", &Table::seed);
  visit("admit_after", &Table::admit_after);
  visit("evict_after", &Table::evict_after);
  visit("max_rows", &Table::max_rows);
  visit("expire_after", &Table::expire_after);
}

}  // namespace

uint64_t HashOfName(std::string_view table) {
  uint64_t hash = 0;
  for (const char byte : table) hash = Scramble(hash + static_cast<uint8_t>(byte) + 1);
  return hash;
}

std::vector<std::string> ChangedOptions(const Table& before, const Table& after) {
  std::vector<std::string> names;
  ForEachOption([&](const char* name, auto member) {
    if (before.*member != after.*member) names.emplace_back(name);
  });
  return names;
}

void CopyOptions(const Table& from, const std::vector<std::string>& names, Table& to) {
  ForEachOption([&](const char* name, auto member) {
    if (absl::c_linear_search(names, name)) to.*member = from.*member;
  });
}

absl::StatusOr<Table> MergeOptions(Table base, const Table& values,
                                   const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (absl::c_linear_search(kChangeableOptions, name)) continue;
    return InvalidArgument("%s cannot be changed, but %s can. For the rest, warm-start a new model",
                           Quote(name), absl::StrJoin(kChangeableOptions, ", "));
  }
  CopyOptions(values, names, base);
  GP_RETURN_IF_ERROR(Validate(base));
  return base;
}

}  // namespace gradpool
