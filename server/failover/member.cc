#include "server/failover/member.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/memory/out_of_memory.h"
#include "base/text/log.h"
#include "base/text/text.h"
#include "server/cluster/follower.h"
#include "server/failover/packing.h"

namespace gradpool::failover {
namespace {

constexpr absl::Duration kTickEvery = absl::Milliseconds(200);
constexpr absl::Duration kDelayWorthTelling = absl::Milliseconds(1500);

}  // namespace

Member::Member(server::Daemon& daemon, Contact self, Executor& thread, Courier& courier,
               Arbiter& arbiter, Hooks hooks)
    : desk_{daemon, std::move(self), courier, arbiter},
      hooks_(std::move(hooks)),
      seat_(desk_, journal_, replica_,
            {.on_promoted = [this] { OnPromoted(); },
             .on_partner_whole = hooks_.on_partner_whole,
             .on_left_alone =
                 [this] {
                   if (on_alone_) std::exchange(on_alone_, nullptr)();
                 },
             .on_over =
                 [this](const std::string& why) {
                   if (!why.empty()) Log(LogLevel::kWarning, why + ", so this daemon starts anew");
                   ending_ = absl::OkStatus();
                 }}),
      thread_(&thread) {
  replica_.Clear(NotThePrimary());
  if (daemon.shard.index == 0) daemon.registry.Pause(NotThePrimary());
}

void Member::Start() {
  desk_.post = [weak = weak_from_this()](std::function<void()> task) {
    if (const auto self = weak.lock()) self->Post(std::move(task));
  };
  desk_.fail = [weak = weak_from_this()](const absl::Status& why) {
    if (const auto self = weak.lock()) self->End(why);
  };
  Publish();
  Post([this] { Tick(); });
}

void Member::Post(std::function<void()> task, std::function<void()> otherwise) {
  {
    MutexLock lock(mu_);
    if (thread_ != nullptr) {
      return thread_->Post(
          [self = shared_from_this(), task = std::move(task), otherwise = std::move(otherwise)] {
            if (self->is_over_) return otherwise ? otherwise() : void();
            const absl::Status status = UnlessOutOfMemory([&] {
              task();
              if (!self->ending_) self->Advance();
              return absl::OkStatus();
            });
            if (!status.ok() || self->ending_) self->EndNow(self->ending_.value_or(status));
          });
    }
  }
  if (otherwise) otherwise();
}

void Member::Advance() {
  // Confirming may lead to a further entry, and a cut needs securing.
  uint64_t last = 0;
  do {
    last = journal_.last();
    seat_.Advance();
    if (lead_) lead_->Advance();
    if (follow_) follow_->Advance();
  } while (last != journal_.last());
}

void Member::Tick() {
  seat_.Reconsider(/*is_tick=*/true);
  Publish();
  desk_.daemon.runtime.clock.At(desk_.Now() + kTickEvery,
                                std::bind_front(desk_.post, [this] { Tick(); }));
}

void Member::Hear(View view) {
  Post([this, view = std::move(view)] {
    seat_.Hear(view);
    if (ending_) return;
    if (lead_) lead_->Hear(view);
    Publish();
  });
}

void Member::Reconsider() {
  Post([this] {
    seat_.Reconsider(/*is_tick=*/false);
    desk_.arbiter.Refresh();
  });
}

void Member::Receive(Contact from, Letter letter) {
  // Behind a pointer, since a task must be copyable and a copy would share the tensors.
  Post([this, from = std::move(from), letter = std::make_shared<Letter>(std::move(letter))] {
    Dispatch(from, std::move(*letter));
  });
}

void Member::Dispatch(const Contact& from, Letter letter) {
  const bool is_from_primary = seat_.standby() != nullptr && seat_.standby()->primary() == from;
  if (std::holds_alternative<letter::Poke>(letter)) {
    desk_.arbiter.Refresh();
  } else if (auto* filing = std::get_if<letter::Filing>(&letter)) {
    if (!is_from_primary) return;
    hooks_.on_filing(std::move(*filing), [this, post = desk_.post, from](const auto& filed) {
      post([this, from, filed] { desk_.courier.Send(from, filed); });
    });
  } else if (std::holds_alternative<letter::Stop>(letter)) {
    if (is_from_primary) hooks_.on_stop();
  } else if (!IsBetweenShards(letter)) {
    const bool is_join = std::holds_alternative<letter::Join>(letter);
    seat_.Receive(from, std::move(letter));
    if (is_join) Publish();
  } else if (lead_) {
    lead_->Receive(from, letter);
  } else if (follow_) {
    follow_->Receive(from, std::move(letter));
  } else if (const auto* survey = std::get_if<letter::Survey>(&letter)) {
    if (!early_survey_ || early_survey_->second.generation < survey->generation)
      early_survey_ = {from, *survey};
    desk_.arbiter.Refresh();
  }
}

void Member::OnPromoted() {
  is_primary_ = true;
  hooks_.on_promoted(replica_.lineage != 0);
  if (desk_.daemon.shard.index == 0) {
    lead_.emplace(desk_, journal_, replica_, seat_.term(),
                  Lead::Events{[this](uint64_t generation) { open_generation_ = generation; },
                               hooks_.on_loss, hooks_.on_note});
    return;
  }
  follow_.emplace(desk_, journal_, replica_,
                  Follow::Events{hooks_.on_generation, std::bind_front(hooks_.on_note, 0)});
  if (early_survey_) follow_->Receive(early_survey_->first, early_survey_->second);
}

void Member::Append(uint64_t generation, const std::shared_ptr<Pending>& pending,
                    std::function<void()> append) {
  Post(
      [this, generation, pending, append = std::move(append)] {
        if (generation == 0 || generation != open_generation_) return pending->Fail(FailingOver());
        append ? append() : lead_->Append(pending);
      },
      [pending] { pending->Fail(NotThePrimary()); });
}

HostedModel::Ties Member::TiesOf(uint64_t model) {
  HostedModel::Ties ties = {replica_.ShardingOf(model)};
  ties.defer = [weak = weak_from_this(), model, generation = generation(),
                leads = desk_.daemon.shard.index == 0](std::shared_ptr<Engine> engine,
                                                       Record record,
                                                       std::vector<std::shared_ptr<Part>> parts) {
    const auto self = weak.lock();
    if (self == nullptr || !leads) return;
    const auto pending = std::make_shared<Pending>();
    pending->entry.is_shared = NeedsEveryShard(record.orders);
    pending->entry.what =
        Entry::Decided{model, std::move(record), std::vector<Cargo>(parts.size())};
    pending->parts = std::move(parts);
    self->Append(generation, pending, [member = self.get(), pending, engine = std::move(engine)] {
      member->lead_->Append(pending, engine.get());
    });
  };
  return ties;
}

void Member::NoteCreated(const std::string& name, const CallId& call, const server::Hosted& created,
                         bool is_from_checkpoint) {
  ObjectImage image = {server::IdentityOf(created), name, call};
  const auto pending = std::make_shared<Pending>(Entry{.is_shared = true});
  if (const auto model = server::AsModel(created); model.ok()) {
    const Coordinator coordinator = (*model)->CopyCoordinator();
    image.what =
        ModelImage{.coordinator = Pack(coordinator), .max_workers = coordinator.job.max_workers};
    pending->entry.what = Entry::Created{std::move(image), is_from_checkpoint};
    // The engine stays as it is until the entry is confirmed.
    return Append(generation(), pending, [this, pending, engine = (*model)->shared_engine()] {
      lead_->Append(pending);
      journal_.PrepareCreation(pending, engine);
    });
  }
  // An accumulator does not, so its image is taken here. The entry comes before the image does.
  pending->entry.what = Entry::Created{image, is_from_checkpoint};
  pending->unprepared = 1;
  Append(generation(), pending);
  replica_.TakeImage(std::move(image), created, [pending](absl::StatusOr<FrozenImage> frozen) {
    std::get<Entry::Created>(pending->entry.what).image = std::move(frozen.value().image);
    --pending->unprepared;
  });
  Listen(created, generation());
}

void Member::NoteDeleted(uint64_t identity, const CallId& call) {
  Append(generation(), std::make_shared<Pending>(
                           Entry{.is_shared = true, .what = Entry::Deleted{identity, call}}));
}

void Member::NoteSource(const CallId& call, int64_t checkpoint) {
  Append(generation(), std::make_shared<Pending>(Entry{.what = Entry::Sourced{call, checkpoint}}));
}

void Member::Listen(const server::Hosted& accumulator, uint64_t generation) {
  VisitAccumulator(accumulator, [&](auto& it) {
    it.Listen([weak = weak_from_this(), generation, identity = it.incarnation()](Effect effect) {
      const auto self = weak.lock();
      if (self == nullptr) return;
      self->Append(generation, std::make_shared<Pending>(
                                   Entry{.what = Entry::Affected{identity, std::move(effect)}}));
    });
  });
}

void Member::WhenConfirmed(uint64_t generation, std::function<void(const absl::Status&)> done) {
  Append(generation, std::make_shared<Pending>(Pending{.done = std::move(done)}));
}

void Member::Install(uint64_t lineage, server::Objects objects) {
  Post([this, lineage, objects = std::move(objects)] {
    if (seat_.partner() != nullptr) seat_.partner()->Outdate();
    journal_.Clear(FailingOver());
    replica_.Install(objects);
    replica_.lineage = lineage;
    seat_.Reconsider(/*is_tick=*/false);
  });
}

void Member::NoteRestored(uint64_t generation) {
  Post([this, generation] { lead_->Restored(generation); });
}

void Member::File(letter::Filing filing, const OnFiled& done) {
  const auto has_none = [done] { done({absl::NotFoundError("there is no standby")}); };
  Post(
      [this, filing = std::move(filing), done, has_none] {
        if (seat_.partner() == nullptr || !seat_.partner()->is_whole()) return has_none();
        seat_.partner()->File(filing, done);
      },
      has_none);
}

void Member::Leave(std::function<void()> on_alone) {
  Post([this, on_alone = std::move(on_alone)] {
    on_alone_ = on_alone;
    seat_.Leave();
    seat_.Reconsider(/*is_tick=*/false);
  });
}

void Member::Vacate(bool stops_standby) {
  Post([this, stops_standby] {
    seat_.Vacate(stops_standby);
    seat_.Reconsider(/*is_tick=*/false);
  });
}

void Member::End(const absl::Status& failure) {
  Post([this, failure] { ending_ = failure; });
}

void Member::EndNow(const absl::Status& failure) {
  is_over_ = true;
  is_primary_ = false;
  open_generation_ = 0;
  Publish();
  server::Daemon& daemon = desk_.daemon;
  daemon.follower ? daemon.follower->BeginGeneration(0, NotThePrimary())
                  : daemon.registry.Pause(NotThePrimary());
  if (daemon.leader) daemon.leader->BeginGeneration(0);
  seat_.Close();
  journal_.Clear(NotThePrimary());
  {
    MutexLock lock(mu_);
    thread_ = nullptr;
  }
  hooks_.on_over(failure);
}

void Member::Send(int shard, const v1::Note& note) {
  Post([this, shard, note] {
    if (lead_) lead_->Tell(shard, note);
    if (follow_) follow_->Tell(note);
  });
}

void Member::Publish() {
  auto standing = std::make_shared<Standing>();
  const View view = seat_.view().value_or(View());
  const Shard own = desk_.daemon.shard;
  standing->warnings = seat_.Warnings();
  standing->is_stuck = seat_.is_stuck();
  standing->has_ready_standby = seat_.has_ready_standby();
  standing->is_placed = view.SeatsOf(own.index).primary.id != 0;
  std::set<uint64_t> known;
  for (int shard = 0; shard < own.count; ++shard) {
    const Seats seats = view.SeatsOf(shard);
    const auto is_spare = [&](const View::Present& one) {
      return one.shard == shard && one.contact != seats.primary;
    };
    Contact standby = seats.standby;
    if (shard == own.index && is_primary_) {
      standby = seat_.partner() != nullptr ? seat_.partner()->contact() : Contact();
    } else if (const auto spare = std::ranges::find_if(view.present, is_spare);
               standby.id == 0 && spare != view.present.end()) {
      standby = spare->contact;
    }
    v1::ShardSeats& told = standing->shards.emplace_back();
    told.set_term(seats.term);
    told.set_primary(seats.primary.address);
    told.set_standby(standby.address);
    told.set_standby_is_ready(standby.id != 0 && standby == seats.standby);
    known.insert({seats.primary.id, seats.standby.id, standby.id});
    if (told.standby_is_ready() || seats.primary.id == 0 || (own.index != 0 && shard != own.index))
      continue;
    standing->warnings.push_back(absl::StrFormat(
        "shard %d has no standby that is ready, so its loss would lose the last steps", shard));
  }
  if (lead_) standing->peers = lead_->peers();
  if (own.index != 0)
    standing->peers[0] =
        follow_ && follow_->leader().id != 0 ? follow_->leader() : view.SeatsOf(0).primary;
  for (const auto& [shard, peer] : standing->peers) known.insert(peer.id);
  if (seat_.standby() != nullptr) known.insert(seat_.standby()->primary().id);
  desk_.courier.Keep(known);

  if (journal_.pending().empty() ||
      std::exchange(confirmed_at_last_look_, journal_.confirmed()) != journal_.confirmed())
    last_progress_ = desk_.Now();
  if (lead_ && desk_.Now() - last_progress_ >= kDelayWorthTelling)
    standing->delay = lead_->Explain();
  MutexLock lock(mu_);
  standing_ = std::move(standing);
}

std::shared_ptr<const Member::Standing> Member::standing() const {
  MutexLock lock(mu_);
  return standing_;
}

std::string Member::NameOf(int shard) const {
  const auto now = standing();
  const bool has_one = shard < std::ssize(now->shards) && !now->shards[shard].primary().empty();
  return absl::StrFormat("shard %d%s", shard, has_one ? " at " + now->shards[shard].primary() : "");
}

std::string Member::FindTrouble(absl::Duration silence, absl::Time since) const {
  std::vector<std::string> troubles;
  const auto now = standing();
  for (const auto& [shard, peer] : now->peers) {
    const Courier::Hearing hearing =
        peer.id != 0 ? desk_.courier.Listen(peer) : Courier::Hearing{absl::InfiniteDuration()};
    const absl::Duration silent = std::min(hearing.silence, desk_.Now() - since);
    if (silent < silence) continue;
    troubles.push_back(peer.id == 0
                           ? absl::StrFormat("shard %d has no daemon", shard)
                           : absl::StrFormat("%s has not answered for %s%s", NameOf(shard),
                                             FormatSeconds(silent),
                                             hearing.why.empty() ? "" : " (" + hearing.why + ")"));
  }
  return absl::StrJoin(troubles, "; ");
}

}  // namespace gradpool::failover
