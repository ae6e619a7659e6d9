// The grouping of a batch's ids, for which PyTorch's sort on the CPU is ten times slower.
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "python/binding/arguments.h"
#include "python/binding/call.h"
#include "python/binding/module.h"
#include "python/binding/results.h"
#include "tensor/radix_sort.h"

namespace gradpool::python {
namespace {

// The fields of gradpool.torch's Groups, in their order.
std::array<Tensor, 4> GroupIds(const Tensor& given) {
  struct Occurrence {
    int64_t index;  // The id.
    int64_t place;
  };
  const std::span<const int64_t> ids = given.values<int64_t>();
  std::vector<Occurrence> sorted(ids.size());
  for (int64_t i = 0; i < given.size(); ++i) sorted[i] = {ids[i], i};
  SortByIndex(std::span(sorted));

  std::array<Tensor, 4> groups;
  for (Tensor& one : groups) one = Tensor::Uninitialized(DType::kInt64, {given.size() + 1});
  const auto distinct = groups[0].mutable_values<int64_t>();
  const auto positions = groups[1].mutable_values<int64_t>();
  const auto order = groups[2].mutable_values<int64_t>();
  const auto starts = groups[3].mutable_values<int64_t>();
  // With no branch, for which ids repeat cannot be predicted.
  int64_t count = 0;
  for (int64_t i = 0; i < given.size(); ++i) {
    distinct[count] = sorted[i].index;
    starts[count] = i;
    count += i == 0 || sorted[i].index != sorted[i - 1].index ? 1 : 0;
    positions[sorted[i].place] = count - 1;
    order[i] = sorted[i].place;
  }
  starts[count] = given.size();
  return {groups[0].Rows(0, count), groups[1].Rows(0, given.size()).Reshape(given.shape()),
          groups[2].Rows(0, given.size()), groups[3].Rows(0, count + 1)};
}

}  // namespace

void BindGrouping(nb::module_& module) {
  module.def("group_ids", [](nb::handle array) {
    const auto ids = FromPython<Tensor>(array);
    const std::array<Tensor, 4> groups = [&] {
      const Unlocked unlocked;
      return GroupIds(ids);
    }();
    return ToPython(std::vector(groups.begin(), groups.end()));
  });
}

}  // namespace gradpool::python
