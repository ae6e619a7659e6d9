#include "model/versions.h"

#include <utility>

namespace gradpool {

void Versions::Withdraw() {
  std::shared_ptr<Kept> withdrawn;  // Destroyed after the lock is released.
  MutexLock lock(mu_);
  withdrawn = std::move(current_);
  if (withdrawn.use_count() <= 1 || !older_.expired()) return;
  uint64_t bytes = 0;
  for (const auto& [name, tensor] : withdrawn->variables) bytes += tensor.byte_size();
  withdrawn->charge = budget_.Hold(bytes);
  older_ = withdrawn;
}

void Versions::Publish(Version version) {
  auto kept = std::make_shared<Kept>(Kept{std::move(version)});
  MutexLock lock(mu_);
  current_ = std::move(kept);
}

Reading Versions::Read() {
  std::shared_ptr<Kept> version;
  Grip kept;
  {
    MutexLock lock(mu_);
    version = current_;
    if (older_.expired()) kept = {version, /*lasting=*/true};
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
  return {version, /*lasting=*/older == nullptr || version == older};
}

}  // namespace gradpool
