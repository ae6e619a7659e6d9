#include "server/failover/lead.h"

#include <algorithm>
#include <utility>

#include "server/cluster/leader.h"

namespace gradpool::failover {

Lead::Lead(const Desk& desk, Journal& journal, Replica& replica, int64_t term, Events events)
    : desk_(desk),
      journal_(journal),
      replica_(replica),
      events_(std::move(events)),
      generation_(static_cast<uint64_t>(term) << 32) {}

void Lead::Hear(const View& view) {
  bool has_changed = !std::exchange(has_begun_, true);
  for (int shard = 1; shard < desk_.daemon.shard.count; ++shard) {
    const Contact primary = view.SeatsOf(shard).primary;
    has_changed |= std::exchange(others_[shard].primary, primary) != primary;
  }
  if (has_changed) BeginGeneration();
  // Such a shard has stopped, after the cluster's last checkpoint, and its state is gone.
  for (auto& [shard, other] : others_) {
    if (replica_.lineage != 0 && other.primary.id == 0 && view.SeatsOf(shard).term != 0)
      other.surveyed.emplace();
  }
}

void Lead::Restored(uint64_t generation) {
  if (generation != generation_) return;
  is_restore_due_ = false;
  BeginGeneration();
}

void Lead::BeginGeneration() {
  state_ = State::kSurveying;
  events_.on_open(0);
  desk_.daemon.registry.Pause(FailingOver());
  desk_.daemon.leader->BeginGeneration(++generation_);
  squares_.clear();
  for (auto& [shard, other] : others_) other = {other.primary};
  Broadcast(letter::Survey{generation_, desk_.daemon.shard.count});
}

void Lead::Receive(const Contact& from, const Letter& letter) {
  const auto sender =
      std::ranges::find(others_, from, [](auto& one) { return one.second.primary; });
  if (sender == others_.end()) return;
  auto& [shard, other] = *sender;
  if (const auto* secured = std::get_if<letter::Secured>(&letter)) {
    if (secured->generation == generation_) other.secured = secured->index;
  } else if (const auto* note = std::get_if<letter::Note>(&letter)) {
    if (v1::Note parsed; parsed.ParseFromString(note->bytes)) events_.on_note(shard, parsed);
  } else if (const auto* squares = std::get_if<letter::Squares>(&letter)) {
    if (squares->generation == generation_) AddSquares(squares->model, shard, squares->squares);
  } else if (const auto* surveyed = std::get_if<letter::Surveyed>(&letter)) {
    if (surveyed->generation == generation_) other.surveyed = *surveyed;
  }
}

void Lead::Cut() {
  std::vector<int> lacking;
  if (replica_.lineage == 0) lacking.push_back(0);
  uint64_t least_held = UINT64_MAX;
  uint64_t last = journal_.last();
  for (const auto& [shard, other] : others_) {
    const letter::Surveyed& surveyed = other.surveyed.value();
    if (surveyed.lineage == 0 || (replica_.lineage != 0 && surveyed.lineage != replica_.lineage))
      lacking.push_back(shard);
    least_held = std::min(least_held, surveyed.held);
    last = std::max(last, surveyed.last);
  }
  is_restore_due_ |= !lacking.empty();
  if (is_restore_due_) {
    state_ = State::kRestoring;
    journal_.Clear(FailingOver());
    return events_.on_loss(
        {generation_, std::move(lacking),
         std::ranges::any_of(others_, [](const auto& one) { return one.second.primary.id == 0; })});
  }

  uint64_t through = journal_.held();
  for (const auto& pending : journal_.pending()) {
    const Entry& entry = pending->entry;
    if (entry.is_shared && entry.index > least_held) through = std::min(through, entry.index - 1);
  }
  state_ = State::kCutting;
  const Entry cut = {.index = cut_index_ = last + 1, .what = Entry::Cut{through}};
  Broadcast(letter::Shared{generation_, cut});
  journal_.Append(std::make_shared<Pending>(cut));
}

void Lead::Open() {
  state_ = State::kOpen;
  events_.on_open(generation_);
  replica_.Revive([this, generation = generation_](server::Registry::Entries entries) {
    if (generation == generation_)
      desk_.daemon.registry.Resume(std::move(entries), replica_.answers);
  });
}

uint64_t Lead::SecuredByOthers() const {
  uint64_t least = UINT64_MAX;
  for (const auto& [shard, other] : others_) least = std::min(least, other.secured);
  return least;
}

void Lead::Advance() {
  const auto has_answered = [](const auto& one) { return one.second.surveyed.has_value(); };
  if (state_ == State::kSurveying && std::ranges::all_of(others_, has_answered)) Cut();
  const uint64_t by_others = SecuredByOthers();
  // Only once every standby has the cut, or one could bring a dropped entry back.
  if (state_ == State::kCutting && std::min(journal_.secured(), by_others) >= cut_index_) Open();
  if (state_ != State::kOpen) return;

  uint64_t through = 0;
  bool is_shared = false;
  for (const auto& pending : journal_.pending()) {
    const Entry& entry = pending->entry;
    if (entry.index > journal_.secured() || (entry.is_shared && entry.index > by_others)) break;
    through = entry.index;
    is_shared |= entry.is_shared;
  }
  if (is_shared) Broadcast(letter::Confirmed{generation_, through});
  journal_.Confirm(through);
  for (const auto& [model, squares] : replica_.TakeSquares()) AddSquares(model, 0, squares);
}

void Lead::AddSquares(uint64_t model, int shard, double squares) {
  std::map<int, double>& all = squares_[model];
  all[shard] = squares;
  if (std::ssize(all) < desk_.daemon.shard.count) return;
  Entry::Norm norm = {model};
  for (const auto& [from, share] : all) norm.squares += share;
  squares_.erase(model);
  Append(std::make_shared<Pending>(Entry{.is_shared = true, .what = norm}));
}

void Lead::Append(const std::shared_ptr<Pending>& pending, Engine* engine) {
  Entry& entry = pending->entry;
  entry.index = journal_.last() + 1;
  Entry shared = {entry.is_shared ? entry.index : 0, entry.is_shared};
  if (others_.empty()) {
    // There is nobody to tell.
  } else if (const auto* decided = std::get_if<Entry::Decided>(&entry.what)) {
    shared.what =
        Entry::Decided{decided->model, {.orders = decided->record.orders}, decided->cargo};
    if (!decided->record.orders.empty()) Broadcast(letter::Shared{generation_, std::move(shared)});
  } else if (const auto* created = std::get_if<Entry::Created>(&entry.what)) {
    const ObjectImage& image = created->image;
    shared.what =
        Entry::Created{{image.identity, image.name, image.creator}, created->is_from_checkpoint};
    Broadcast(letter::Shared{generation_, std::move(shared)});
  } else if (entry.is_shared) {
    Broadcast(letter::Shared{generation_, entry});
  }
  journal_.Append(pending);
  if (engine != nullptr) journal_.Prepare(pending, *engine);
}

void Lead::Tell(int shard, v1::Note note) const {
  const Contact& to = others_.at(shard).primary;
  note.set_generation(generation_);
  if (to.id != 0) desk_.courier.Send(to, letter::Note{note.SerializeAsString()});
}

void Lead::Broadcast(const Letter& letter) const {
  for (const auto& [shard, other] : others_) {
    if (other.primary.id != 0) desk_.courier.Send(other.primary, letter);
  }
}

std::map<int, Contact> Lead::peers() const {
  std::map<int, Contact> peers;
  for (const auto& [shard, other] : others_) peers[shard] = other.primary;
  return peers;
}

std::string Lead::Explain() const {
  if (journal_.pending().empty()) return "";
  const Entry& first = journal_.pending().front()->entry;
  int late = first.index > journal_.secured() ? 0 : -1;
  for (const auto& [shard, other] : others_) {
    if (other.secured < (first.is_shared ? first.index : cut_index_)) late = shard;
  }
  return late < 0 ? "" : absl::StrFormat("shard %d waits for its standby, or for etcd", late);
}

}  // namespace gradpool::failover
