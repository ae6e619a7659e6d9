#include "gradpool/autodiff/registry.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "autodiff/builtin_ops.h"
#include "autodiff/fail.h"
#include "autodiff/names.h"
#include "autodiff/op.h"
#include "base/text/text.h"
#include "base/threads/mutex.h"

namespace gradpool::autodiff {
namespace {

// The name by which a built-in op goes on, in graphs too, once a user's op has taken its own.
std::string SpareName(std::string_view name) { return "gradpool." + std::string(name); }

// The built-in ops never change, so finding one takes no lock unless a name has been taken. Nothing
// is ever removed.
class Registry {
 public:
  Registry() {
    for (const auto list : kBuiltinOpLists) {
      for (Op& op : list()) builtin_ops_.push_back(std::move(op));
    }
    for (const Op& op : builtin_ops_) GP_CHECK(builtin_by_name_.emplace(op.name, &op).second);
    for (const char* name : kYieldingOps) {
      Op& spare = spares_[name] = *builtin_by_name_.at(name);
      spare.name = SpareName(name);
      builtin_by_name_.emplace(spare.name, &spare);
    }
  }

  const Op* Find(std::string_view name) const {
    const auto it = builtin_by_name_.find(name);
    if (it != builtin_by_name_.end() && !IsTaken(name)) return it->second;
    MutexLock lock(mu_);
    const auto added = added_ops_.find(name);
    return added == added_ops_.end() ? nullptr : &added->second;
  }

  const Op* FindOwn(std::string_view name) const {
    return IsTaken(name) ? &spares_.find(name)->second : Find(name);
  }

  const GradientFactory* FindGradient(const Op& op) const {
    if (op.gradient) return &op.gradient;
    MutexLock lock(mu_);
    const auto it = added_gradients_.find(&op);
    return it == added_gradients_.end() ? nullptr : &it->second;
  }

  bool Add(const Op& op) {
    MutexLock lock(mu_);
    if (spares_.contains(op.name)) {
      is_any_taken_ = true;
    } else if (builtin_by_name_.contains(op.name)) {
      return false;
    }
    return added_ops_.emplace(op.name, op).second;
  }

  bool AddGradient(const Op& op, GradientFactory factory) {
    MutexLock lock(mu_);
    return !op.gradient && added_gradients_.emplace(&op, std::move(factory)).second;
  }

  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    MutexLock lock(mu_);
    names.reserve(builtin_ops_.size() + added_ops_.size());
    for (const Op& op : builtin_ops_) names.push_back(op.name);
    for (const auto& [name, op] : added_ops_) {
      // A name that was taken is there already, and the op that had it is not.
      names.push_back(spares_.contains(name) ? SpareName(name) : name);
    }
    std::ranges::sort(names);
    return names;
  }

 private:
  bool IsTaken(std::string_view name) const {
    if (!is_any_taken_ || !spares_.contains(name)) return false;
    MutexLock lock(mu_);
    return added_ops_.contains(name);
  }

  OpList builtin_ops_;
  std::map<std::string, Op, std::less<>> spares_;  // By the name that each would yield.
  std::atomic<bool> is_any_taken_ = false;
  absl::flat_hash_map<std::string_view, const Op*> builtin_by_name_;

  mutable Mutex mu_;
  std::map<std::string, Op, std::less<>> added_ops_ ABSL_GUARDED_BY(mu_);
  std::map<const Op*, GradientFactory> added_gradients_ ABSL_GUARDED_BY(mu_);
};

Registry& TheRegistry() {
  // Never destroyed, since graphs in other static objects point into it.
  static auto* const registry = new Registry;
  return *registry;
}

absl::Status NoSuchOp(std::string_view name) {
  return Failure(absl::StatusCode::kNotFound, "there is no op %s", Quote(name));
}

const Op& Found(const Op* op, std::string_view name) {
  if (op == nullptr) throw Error(NoSuchOp(name));
  return *op;
}

}  // namespace

const Op& FindOp(std::string_view name) { return Found(TheRegistry().Find(name), name); }
const Op& FindOwnOp(std::string_view name) { return Found(TheRegistry().FindOwn(name), name); }

const GradientFactory* FindGradient(const Op& op) { return TheRegistry().FindGradient(op); }

Attributes WithDefaults(const Op& op, Attributes given) {
  for (const auto& [name, default_value] : op.attributes) {
    if (default_value && given.Find(name) == nullptr) given.Set(name, *default_value);
  }
  return given;
}

absl::Status RegisterOp(OpDefinition definition) {
  const Op op{.name = std::move(definition.name),
              .attributes = definition.attributes,
              .takes_any_attribute = definition.attributes.empty(),
              .infer = std::move(definition.infer),
              .kernel = std::move(definition.kernel)};
  GP_RETURN_IF_ERROR(Try([&] {
    CheckName("op", op.name);
    for (const AttributeDefinition& attribute : op.attributes)
      CheckName("attribute", attribute.name);
  }));
  if (!op.infer || !op.kernel) {
    return InvalidArgument("op %s needs an infer function and a kernel", Quote(op.name));
  }
  if (TheRegistry().Add(op)) return absl::OkStatus();
  return Failure(absl::StatusCode::kAlreadyExists, "op %s is registered already", Quote(op.name));
}

absl::Status RegisterGradient(std::string_view op, GradientFactory factory) {
  const Op* found = TheRegistry().Find(op);
  if (found == nullptr) return NoSuchOp(op);
  if (!factory) return InvalidArgument("the gradient factory for op %s is null", Quote(op));
  if (TheRegistry().AddGradient(*found, std::move(factory))) return absl::OkStatus();
  return Failure(absl::StatusCode::kAlreadyExists, "op %s has a gradient already", Quote(op));
}

std::vector<std::string> RegisteredOps() { return TheRegistry().Names(); }

}  // namespace gradpool::autodiff
