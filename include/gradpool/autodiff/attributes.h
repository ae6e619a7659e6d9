// The settings of an operation.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "gradpool/autodiff/function.h"
#include "gradpool/tensor.h"

namespace gradpool::autodiff {

using Ints = std::vector<int64_t>;

using Attribute =
    std::variant<std::string, int64_t, double, bool, DType, PartialShape, Function, Tensor,
                 std::vector<std::string>, Ints, std::vector<double>, std::vector<bool>,
                 std::vector<DType>, std::vector<PartialShape>, std::vector<Function>>;

// "int", "list of shape".
const char* KindName(const Attribute& attribute);

// Attributes by name. Copies are cheap and independent.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries);

  // Replaces any attribute of that name.
  void Set(std::string name, Attribute value);

  // Null if there is none.
  const Attribute* Find(std::string_view name) const;

  // Throws if it is missing or of another kind.
  template <typename T>
  const T& Get(std::string_view name) const {
    const Attribute* found = Find(name);
    if (const T* value = std::get_if<T>(found)) return *value;
    Mismatch(name, found, kKind<T>);
  }

  // In order of name.
  absl::Span<const Entry> entries() const;

 private:
  template <typename T, typename... Kinds>
  static constexpr size_t IndexOf(const std::variant<Kinds...>* /*unused*/) {
    size_t index = 0;
    (void)((std::is_same_v<T, Kinds> || (++index, false)) || ...);
    return index;
  }
  template <typename T>
  static constexpr size_t kKind = IndexOf<T>(static_cast<const Attribute*>(nullptr));

  [[noreturn]] static void Mismatch(std::string_view name, const Attribute* found, size_t kind);

  std::shared_ptr<const std::vector<Entry>> entries_;
};

}  // namespace gradpool::autodiff
