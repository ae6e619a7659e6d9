#include "server/failover/replica.h"

#include <algorithm>
#include <utility>

#include "base/overloaded.h"
#include "base/text/text.h"
#include "model/engine/warm_start.h"
#include "server/failover/member.h"
#include "server/failover/packing.h"

namespace gradpool::failover {
namespace {

// So many entries may wait for their arithmetic before a standby holds its primary back.
constexpr int64_t kMostUnfinished = 8;

absl::Status ObjectDeleted() { return absl::NotFoundError("it has been deleted"); }

absl::StatusOr<server::Hosted> AccumulatorFrom(AccumulatorImage image, const Runtime& runtime) {
  if (image.saved.sparse) return HostedSparse::FromImage(std::move(image), runtime);
  return HostedDense::FromImage(std::move(image), runtime);
}

}  // namespace

void Pending::Fail(const absl::Status& reason) {
  for (size_t i = 0; i < parts.size(); ++i) {
    const Order::Kind kind = std::get<Entry::Decided>(entry.what).record.orders[i].kind;
    if (parts[i] && (kind == Order::Kind::kServe || kind == Order::Kind::kSave))
      std::exchange(parts[i]->serve, nullptr)(reason);
  }
  parts.clear();
  if (done) std::exchange(done, nullptr)(reason);
}

Replica::Kept* Replica::Find(uint64_t identity) {
  const auto name = names_.find(identity);
  return name == names_.end() ? nullptr : &objects_.at(name->second);
}

Replica::Kept& Replica::Replace(const std::string& name, uint64_t identity) {
  if (objects_.contains(name)) Remove(objects_.at(name).identity, ObjectDeleted());
  names_[identity] = name;
  Kept& kept = objects_[name];
  kept.identity = identity;
  return kept;
}

void Replica::Remove(uint64_t identity, const absl::Status& reason) {
  const Kept* kept = Find(identity);
  if (kept == nullptr) return;
  if (kept->engine) kept->engine->Abandon(reason);
  // A take that waits keeps its accumulator alive.
  if (kept->accumulator) VisitAccumulator(*kept->accumulator, [&](auto& it) { it.Close(reason); });
  if (kept->awaits_norm) --awaiting_norms_;
  untold_.erase(identity);
  objects_.erase(names_.extract(identity).mapped());
}

void Replica::Clear(const absl::Status& reason) {
  while (!objects_.empty()) Remove(objects_.begin()->second.identity, reason);
  lineage = 0;
  answers = {};
  answers.Inherit(desk_.Now());
}

void Replica::Install(const server::Objects& objects) {
  for (const auto& [name, hosted] : objects) {
    Kept& kept = Replace(name, server::IdentityOf(hosted));
    const auto model = server::AsModel(hosted);
    if (!model.ok()) {
      kept.accumulator = hosted;
      continue;
    }
    kept.engine = (*model)->shared_engine();
    if (desk_.daemon.shard.index == 0) kept.coordinator.emplace((*model)->CopyCoordinator());
  }
}

absl::Status Replica::Apply(Pending& pending) {
  absl::Status status;
  std::visit(
      Overloaded{
          [&](Entry::Decided& decided) {
            Kept* model = Find(decided.model);
            if (model == nullptr) return pending.Fail(ObjectDeleted());
            status = Apply(decided, pending, *model);
          },
          [&](Entry::Affected& affected) {
            const Kept* kept = Find(affected.accumulator);
            if (kept == nullptr) return;
            VisitAccumulator(*kept->accumulator,
                             [&](auto& it) { it.Repeat(std::move(affected.effect)); });
          },
          [&](Entry::Created& created) { status = Create(created, std::move(pending.engine)); },
          [&](const Entry::Deleted& deleted) {
            Remove(deleted.identity, ObjectDeleted());
            answers.deletions.Once(deleted.call, desk_.Now(), absl::OkStatus).IgnoreError();
          },
          [&](const Entry::Sourced& sourced) {
            answers.sources.Remember(sourced.call, sourced.checkpoint, desk_.Now());
          },
          [&](const Entry::Norm& norm) {
            Kept* model = Find(norm.model);
            if (model == nullptr) return;
            --model->norms_owed;
            if (model->norms_to_skip > 0) return void(--model->norms_to_skip);
            model->norms.push_back(norm.squares);
            ResumeIfNormIsKnown(*model);
          },
          [](Entry::Mark) {}, [](Entry::Cut) {}},
      pending.entry.what);
  if (pending.done) std::exchange(pending.done, nullptr)(absl::OkStatus());
  return status;
}

absl::Status Replica::Apply(Entry::Decided& decided, Pending& pending, Kept& model) {
  const std::vector<Order> orders = std::exchange(decided.record.orders, {});
  const std::vector<std::shared_ptr<Part>> parts = std::exchange(pending.parts, {});
  if (model.coordinator) {
    model.coordinator->Decide(decided.record);
    model.coordinator->job.health.TakeWarnings();
    if (!std::ranges::equal(orders, decided.record.orders, {}, &Order::kind, &Order::kind))
      return absl::InternalError("a record has led to other orders here than where it was made");
  }
  Engine& engine = *model.engine;
  for (size_t i = 0; i < orders.size(); ++i) {
    const Order& order = orders[i];
    Cargo cargo = std::move(decided.cargo[i]);
    if (order.stands_alone()) {
      if (order.update.max_norm && desk_.daemon.shard.count > 1) ++model.norms_owed;
      engine.Apply(order, nullptr);
    } else if (!parts.empty() && parts[i]) {
      cargo = {};
      engine.Apply(order, parts[i].get());
    } else if (auto* aside = std::get_if<Cargo::SetAside>(&cargo.what)) {
      Part part = SetAside(std::move(*aside), model.engine);
      engine.Apply(order, &part);
    } else if (!std::holds_alternative<std::monostate>(cargo.what)) {
      Part part = engine.StageCargo(order, std::move(cargo), desk_.fail);
      GP_RETURN_IF_ERROR(part.found.refusal);
      engine.Apply(order, &part);
    }
  }
  if (parts.empty() && pending.entry.is_shared) {
    ++unfinished_;
    engine.strand().Queue([this, post = desk_.post] { post([this] { --unfinished_; }); });
  }
  engine.strand().Drain();
  return absl::OkStatus();
}

Part Replica::SetAside(Cargo::SetAside what, const std::shared_ptr<Engine>& source) {
  sources_[what.id] = source;
  const auto keep = [shelf = desk_.daemon.inheritances](absl::StatusOr<WarmStartShare> share) {
    if (!share.ok()) return;
    const uint64_t id = share->staying.id;
    shelf->Put(id, std::move(share->staying));
  };
  return StageSetAside(*source, desk_.daemon.shard, std::move(what), keep);
}

absl::Status Replica::Create(Entry::Created& created, std::shared_ptr<Engine> engine) {
  const bool has_rows = engine != nullptr || created.inheritance == 0;
  const uint64_t identity = created.image.identity;
  GP_RETURN_IF_ERROR(Add(std::move(created.image), std::move(engine)));
  if (has_rows) return absl::OkStatus();
  const auto shelf = desk_.daemon.inheritances;
  const auto take = [shelf, id = created.inheritance, fail = desk_.fail] {
    std::optional<Inheritance> taken = shelf->Take(id);
    if (!taken) fail(absl::AbortedError("what was set aside for a warm start is gone"));
    return taken;
  };
  Find(identity)->engine->CopyRowsFrom(sources_[created.inheritance].lock(), take);
  // The others are of workers that lost the race to create the model, and would hold memory.
  sources_.erase(created.inheritance);
  for (const auto& [id, weak] : std::exchange(sources_, {})) {
    if (const auto source = weak.lock()) source->strand().Run([shelf, id] { shelf->Take(id); });
  }
  return absl::OkStatus();
}

bool Replica::is_behind() const {
  // A norm is itself an entry, and must not be held back.
  return unfinished_ > kMostUnfinished && awaiting_norms_ == 0;
}

void Replica::DropDrafts() {
  for (const auto& [name, kept] : objects_) {
    if (kept.engine) kept.engine->DropDraft();
  }
}

Sharding Replica::ShardingOf(uint64_t model) {
  const Shard shard = desk_.daemon.shard;
  if (shard.count == 1) return {shard};
  return {shard,
          [this, post = desk_.post, model](double squares, std::function<void(double)> resume) {
            post([this, model, squares, resume = std::move(resume)] {
              Kept* kept = Find(model);
              if (kept == nullptr) return;
              kept->awaits_norm = resume;
              untold_[model] = kept->squares = squares;
              ++awaiting_norms_;
              ResumeIfNormIsKnown(*kept);
            });
          }};
}

void Replica::ResumeIfNormIsKnown(Kept& model) {
  if (!model.awaits_norm || model.norms.empty()) return;
  const double squares = model.norms.front();
  model.norms.pop_front();
  untold_.erase(model.identity);
  --awaiting_norms_;
  std::exchange(model.awaits_norm, nullptr)(squares);
}

void Replica::RetellSquares() {
  for (const auto& [name, kept] : objects_) {
    if (kept.awaits_norm) untold_[kept.identity] = kept.squares;
  }
}

size_t Replica::TakeImages(const OnImage& on_image) {
  for (const auto& [name, kept] : objects_) {
    ObjectImage image = {kept.identity, name, kept.creator};
    if (kept.accumulator) {
      TakeImage(std::move(image), *kept.accumulator, on_image);
      continue;
    }
    ModelImage& model = image.what.emplace<ModelImage>();
    model.norms_owed = kept.norms_owed;
    if (kept.coordinator) {
      model.coordinator = Pack(*kept.coordinator);
      model.max_workers = kept.coordinator->job.max_workers;
    }
    TakeImage(std::move(image), kept.engine, on_image);
  }
  return objects_.size();
}

void Replica::TakeImage(ObjectImage image, const std::shared_ptr<Engine>& engine,
                        OnImage done) const {
  engine->TakeImage([post = desk_.post, image = std::move(image), done = std::move(done)](
                        absl::StatusOr<FrozenModel> frozen, EngineImage share) mutable {
    if (!frozen.ok()) return post(std::bind_front(done, frozen.status()));
    std::get<ModelImage>(image.what).engine = std::move(share);
    post(std::bind_front(done, FrozenImage{std::move(image), *std::move(frozen)}));
  });
}

void Replica::TakeImage(ObjectImage image, const server::Hosted& accumulator, OnImage done) const {
  VisitAccumulator(accumulator, [&](auto& it) {
    it.TakeImage([post = desk_.post, image = std::move(image),
                  done = std::move(done)](AccumulatorImage state) mutable {
      image.what = std::move(state);
      post(std::bind_front(done, FrozenImage{std::move(image)}));
    });
  });
}

absl::Status Replica::Add(ObjectImage image, std::shared_ptr<Engine> engine) {
  const Runtime& runtime = desk_.daemon.runtime;
  Kept& kept = Replace(image.name, image.identity);
  kept.creator = image.creator;
  if (auto* accumulator = std::get_if<AccumulatorImage>(&image.what)) {
    GP_ASSIGN_OR_RETURN(kept.accumulator, AccumulatorFrom(std::move(*accumulator), runtime));
    return absl::OkStatus();
  }
  auto* model = std::get_if<ModelImage>(&image.what);
  if (model == nullptr) {
    Remove(image.identity, ObjectDeleted());
    return absl::OkStatus();
  }
  if (engine == nullptr) {
    auto made = Engine::FromImage(std::move(model->engine), ShardingOf(image.identity),
                                  image.identity, runtime);
    if (!made.ok()) return WithContext(made.status(), "model " + Quote(image.name));
    engine = *std::move(made);
  }
  kept.engine = std::move(engine);
  // Not before now, or the entry's image would wait for the copy, and the journal with it.
  kept.engine->CopyInheritedRows();
  kept.norms_owed = kept.norms_to_skip = model->norms_owed;
  if (desk_.daemon.shard.index != 0) return absl::OkStatus();
  kept.coordinator.emplace(Job(kept.engine->spec(), image.identity, model->max_workers, {}),
                           nullptr);
  return Unpack(model->coordinator, *kept.coordinator);
}

void Replica::AddRows(letter::ImageOfRows rows, std::function<void()> done) {
  Engine& engine = *Find(rows.model)->engine;
  engine.WithShare(
      [rows = std::move(rows), post = desk_.post, fail = desk_.fail,
       done = std::move(done)](const absl::StatusOr<Share*>& share) {
        const absl::Status status =
            share.ok() ? (*share)->RestoreBatch(rows.table, rows.rows) : share.status();
        status.ok() ? post(done) : fail(status);
      },
      Engine::kMuchWork);
  engine.strand().Drain();
}

void Replica::Revive(std::function<void(server::Registry::Entries)> done) {
  struct Revival {
    server::Registry::Entries entries;
    size_t missing;
  };
  const auto revival = std::make_shared<Revival>(server::Registry::Entries(), objects_.size() + 1);
  const auto count = [revival, done = std::move(done)] {
    if (--revival->missing == 0) done(std::move(revival->entries));
  };
  server::Daemon& daemon = desk_.daemon;
  const uint64_t generation = daemon.member->generation();
  for (const auto& [name, kept] : objects_) {
    if (kept.engine) {
      revival->entries[name] = {
          HostedModel::TakeOver(kept.engine, kept.coordinator, kept.identity, daemon.runtime.clock,
                                daemon.TiesOf(name, kept.identity)),
          kept.creator};
      count();
      continue;
    }
    // The takes that waited have lost their callers. The second accumulator is told so too.
    const auto revive = [this, &daemon, generation, revival,
                         count](absl::StatusOr<FrozenImage> frozen) {
      ObjectImage& image = frozen.value().image;
      const absl::StatusOr<server::Hosted> second =
          AccumulatorFrom(std::get<AccumulatorImage>(std::move(image.what)), daemon.runtime);
      if (!second.ok()) return desk_.fail(second.status());
      daemon.member->Listen(*second, generation);
      VisitAccumulator(*second, [](auto& it) {
        it.Close(FailingOver());
        it.Reopen();
      });
      revival->entries[image.name] = {*second, image.creator};
      count();
    };
    TakeImage({kept.identity, name, kept.creator}, *kept.accumulator, revive);
  }
  count();
}

}  // namespace gradpool::failover
