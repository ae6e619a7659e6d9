#include "server/failover/journal.h"

#include <algorithm>
#include <utility>

namespace gradpool::failover {

bool NeedsEveryShard(const std::vector<Order>& orders) {
  return std::ranges::any_of(orders, [](const Order& order) {
    return order.kind != Order::Kind::kAdd && order.kind != Order::Kind::kDrop;
  });
}

uint64_t Journal::prepared() const {
  uint64_t through = confirmed_;
  for (const auto& pending : pending_) {
    if (pending->unprepared > 0) break;
    through = pending->entry.index;
  }
  return through;
}

uint64_t Journal::held() const {
  uint64_t through = confirmed_;
  for (const auto& pending : pending_) {
    const Entry& entry = pending->entry;
    if (entry.index <= secured_ && !std::holds_alternative<Entry::Cut>(entry.what))
      through = entry.index;
  }
  return through;
}

void Journal::Append(std::shared_ptr<Pending> pending) {
  last_ = pending->entry.index;
  if (const auto* cut = std::get_if<Entry::Cut>(&pending->entry.what)) {
    DropAfter(cut->through, FailingOver());
    Confirm(cut->through);
    replica_.DropDrafts();
    replica_.RetellSquares();
  }
  pending_.push_back(std::move(pending));
}

void Journal::Prepare(const std::shared_ptr<Pending>& pending, Engine& engine) const {
  using enum Order::Kind;
  auto& [model, record, cargo] = std::get<Entry::Decided>(pending->entry.what);
  for (size_t i = 0; i < record.orders.size(); ++i) {
    const Order& order = record.orders[i];
    std::shared_ptr<Part>& part = pending->parts[i];
    if (order.kind == kAdd || order.kind == kDrop) {
      if (part) engine.Draft(order, *part);
    } else if (order.kind == kCopy) {
      ++pending->unprepared;
      engine.CloseDraft(
          order, [post = desk_.post, fail = desk_.fail, pending, i](absl::StatusOr<CopiedSum> sum) {
            if (!sum.ok()) return fail(sum.status());
            post([pending, i, sum = *std::move(sum)]() mutable {
              std::get<Entry::Decided>(pending->entry.what).cargo[i].what = std::move(sum);
              --pending->unprepared;
            });
          });
    } else if (part && (order.kind == kChange || order.kind == kServe || order.kind == kSave)) {
      cargo[i] = std::exchange(part->cargo, {});
      continue;
    }
    part = nullptr;
  }
}

void Journal::PrepareCreation(const std::shared_ptr<Pending>& pending,
                              const std::shared_ptr<Engine>& engine) const {
  ObjectImage& image = std::get<Entry::Created>(pending->entry.what).image;
  const auto keep = [this, pending, &image](absl::StatusOr<FrozenImage> frozen) {
    if (!frozen.ok()) return desk_.fail(frozen.status());
    image = std::move(frozen->image);
    --pending->unprepared;
  };
  ++pending->unprepared;
  pending->engine = engine;
  std::get<Entry::Created>(pending->entry.what).inheritance = engine->inheritance();
  replica_.TakeImage(image, engine, keep);
}

void Journal::Confirm(uint64_t through) {
  confirmed_ = std::max(confirmed_, through);
  while (replica_.lineage != 0 && !pending_.empty() &&
         pending_.front()->entry.index <= confirmed_) {
    const std::shared_ptr<Pending> first = std::move(pending_.front());
    pending_.pop_front();
    const absl::Status status = replica_.Apply(*first);
    if (status.ok()) continue;
    Clear(FailingOver());
    desk_.fail(status);
  }
}

void Journal::DropAfter(uint64_t index, const absl::Status& reason) {
  while (!pending_.empty() && pending_.back()->entry.index > index) {
    pending_.back()->Fail(reason);
    pending_.pop_back();
  }
}

void Journal::Clear(const absl::Status& reason) {
  DropAfter(0, reason);
  replica_.Clear(reason);
}

}  // namespace gradpool::failover
