#include "model/versions.h"

#include <utility>

namespace gradpool {

void Versions::Withdraw() {
  std::shared_ptr<Kept> withdrawn;  // Destroyed after the lock is released.
  {
    MutexLock lock(mu_);
    withdrawn = std::move(current_);
    if (withdrawn == nullptr) return;
    if (withdrawn.use_count() > 1) {
      if (!withdrawn->lent) return;
      withdrawn->charge = budget_.Hold(withdrawn->bytes);
      older_ = withdrawn;
      return;
    }
  }
  // use_count() is a relaxed load. Dropping a copy acquires what the last reader did.
  std::shared_ptr<Kept>(withdrawn).reset();
  spare_ = std::move(withdrawn->variables);
  for (auto& [name, tensor] : spare_) tensor = {};
}

void Versions::Publish(Version version, const NamedTensors& variables) {
  auto kept = std::make_shared<Kept>(Kept{std::move(version)});
  kept->variables = spare_.empty() ? NamedTensors(variables) : std::exchange(spare_, {});
  auto published = kept->variables.begin();
  for (const auto& [name, tensor] : variables) {
    (published++)->second = tensor;
    kept->bytes += tensor.byte_size();
  }
  MutexLock lock(mu_);
  current_ = std::move(kept);
}

bool Versions::TryToLend(Kept& current) {
  if (!current.lent) current.lent = older_.expired() && budget_.CheckRoom(current.bytes, "").ok();
  return current.lent;
}

Reading Versions::Read() {
  std::shared_ptr<Kept> version;
  Grip kept;
  {
    MutexLock lock(mu_);
    version = current_;
    if (TryToLend(*version)) kept = {version, /*lasting=*/true};
  }
  Loan loan = [self = shared_from_this(), wanted = std::weak_ptr(version), kept]() mutable {
    if (kept.lasting) return kept;
    Grip grip = self->GripOn(wanted);
    if (grip.lasting) kept = grip;
    return grip;
  };
  return {std::move(version), std::move(loan)};
}

Grip Versions::GripOn(const std::weak_ptr<Kept>& wanted) {
  std::shared_ptr<Kept> version;  // These two are destroyed after the lock is released.
  std::shared_ptr<Kept> older;
  MutexLock lock(mu_);
  version = wanted.lock();
  older = older_.lock();
  if (version == nullptr || (version != current_ && version != older)) return {};
  return {version, /*lasting=*/version == older || TryToLend(*version)};
}

}  // namespace gradpool
