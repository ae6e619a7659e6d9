#include "model/engine/versions.h"

#include <utility>

namespace gradpool {

void Versions::Withdraw() {
  std::shared_ptr<Kept> withdrawn;  // Destroyed after the lock is released.
  {
    MutexLock lock(mu_);
    withdrawn = std::move(current_);
    if (withdrawn == nullptr) return;
    if (withdrawn.use_count() > 1) {
      if (!withdrawn->lasting_hold.expired()) withdrawn->charge = budget_.Hold(withdrawn->bytes);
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

Reading Versions::Read() {
  std::shared_ptr<Kept> version;
  {
    MutexLock lock(mu_);
    version = current_;
  }
  Grip kept = GripOn(version);
  if (!kept.lasting) kept = {};
  Loan loan = [self = shared_from_this(), wanted = std::weak_ptr(version), kept]() mutable {
    if (kept.lasting) return kept;
    Grip grip = self->GripOn(wanted);
    if (grip.lasting) kept = grip;
    return grip;
  };
  return {std::move(version), std::move(loan)};
}

Grip Versions::GripOn(const std::weak_ptr<Kept>& wanted) {
  std::shared_ptr<Kept> version;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  version = wanted.lock();
  if (version == nullptr) return {};
  if (auto hold = version->lasting_hold.lock()) return {std::move(hold), /*lasting=*/true};
  if (version != current_) return {};
  std::optional<Charge> room = budget_.TryLend(version->bytes);
  if (!room) return {version, /*lasting=*/false};
  // The version goes before the room, whose release may begin the next step.
  const auto hold =
      std::make_shared<std::pair<Charge, std::shared_ptr<Kept>>>(*std::move(room), version);
  version->lasting_hold = hold;
  return {hold, /*lasting=*/true};
}

}  // namespace gradpool
