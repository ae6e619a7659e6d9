#include "tests/server/simulation/simulated_pairs.h"

#include <algorithm>
#include <utility>

#include "base/memory/buffer.h"
#include "server/cluster/follower.h"
#include "server/cluster/leader.h"
#include "tests/support/matchers.h"

namespace gradpool::simulation {
namespace {

using failover::Contact;

constexpr absl::Duration kSimulatedLease = absl::Seconds(5);
// Well before a spare would give a frozen primary up.
constexpr absl::Duration kLongestFault = absl::Seconds(12);

}  // namespace

class SimulatedPairs::Node final : public failover::Courier, public failover::Arbiter {
 public:
  Node(SimulatedPairs& world, int place)
      : world(world),
        place(place),
        contact{++world.last_id_, absl::StrCat("place ", place)},
        daemon{{.shard = place / 2, .shard_count = world.shards_}, fake.runtime()} {
    fake.clock.Advance(absl::Hours(world.history_.Between(0, 100)));
    const auto send = [this](int shard, const v1::Note& note) { member->Send(shard, note); };
    if (daemon.shard.index == 0) {
      daemon.leader = cluster::Leader::Create(world.shards_, fake.clock, absl::Seconds(10), send);
    } else {
      daemon.follower = std::make_shared<cluster::Follower>(daemon.shard, daemon.registry,
                                                            std::bind_front(send, 0), nullptr);
    }
    member = std::make_shared<failover::Member>(
        daemon, contact, thread, *this, *this,
        failover::Member::Hooks{
            .on_promoted =
                [&history = world.history_, this](bool has_state) {
                  if (!has_state) return;
                  history.Reached(daemon.leader ? "a leader was replaced"
                                                : "a follower was replaced");
                },
            .on_loss = [this](const server::Loss& loss) { RestoreAll(loss.generation); },
            .on_partner_whole = [](const auto& done) { done(); },
            .on_generation = [](uint64_t) {},
            .on_note =
                [this](int shard, const v1::Note& note) {
                  daemon.leader ? daemon.leader->Receive(shard, note)
                                : daemon.follower->Receive(note);
                },
            .on_over =
                [this](const absl::Status& failure) {
                  is_over = true;
                  if (!failure.ok()) this->world.history_.Fail(failure.ToString());
                }});
    daemon.peers = daemon.member = member.get();
    member->Start();
  }

  ~Node() override {
    is_dead = true;
    for (const auto& weak : streams) {
      if (const auto stream = weak.lock()) stream->Cut();
    }
    member->End(absl::OkStatus());
    while (!is_idle()) RunAll();
  }

  bool is_idle() const { return thread.is_idle() && fake.executor.is_idle(); }
  void RunAll() {
    thread.RunAll();
    fake.executor.RunAll();
  }

  uint64_t Send(const Contact& to, const failover::Letter& letter) override {
    const failover::Parcel parcel = failover::Pack(letter);
    const uint64_t size = parcel.payload.size();
    const std::shared_ptr<std::byte> bytes = AllocateBuffer(size + 1);
    parcel.payload.CopyTo(0, size, bytes.get(), InlineExecutor());
    if (!is_dead) LinkTo(to.id).letters.emplace_back(parcel.text, wire::PayloadReader(bytes, size));
    return parcel.size();
  }

  Hearing Listen(const Contact& to) override {
    if (is_dead) return {};
    return {world.now_ - LinkTo(to.id).last_heard,
            world.Find(to.id) == nullptr && !world.vanished_.contains(to.id)};
  }

  void Keep(const std::set<uint64_t>& /*ids*/) override {}
  void Refresh() override { next_read = {}; }
  void Propose(failover::Seats seats, std::vector<uint64_t> absent) override {
    proposal = {contact.id, daemon.shard.index, std::move(seats), std::move(absent)};
  }
  absl::Status status() const override { return absl::OkStatus(); }

  SimulatedPairs& world;
  const int place;
  const Contact contact;
  test::FakeRuntime fake;
  test::DeferredExecutor thread;
  server::Daemon daemon;
  std::shared_ptr<failover::Member> member;
  std::vector<std::weak_ptr<Stream>> streams;
  std::optional<Proposal> proposal;
  absl::Duration next_read;
  bool is_frozen = false;
  bool is_cut_from_etcd = false;
  bool is_leaving = false;
  bool is_over = false;
  bool is_dead = false;

 private:
  Link& LinkTo(uint64_t to) {
    return world.links_.try_emplace({contact.id, to}, Link{.last_heard = world.now_}).first->second;
  }

  void RestoreAll(uint64_t generation) {
    world.history_.Expect(++world.restores_ == 1, "Survives: no shard loses its state");
    for (int shard = 0; shard < world.shards_; ++shard) {
      const server::Daemon& on = world.places_[world.PrimaryOf(shard)]->daemon;
      NamedTensors pieces =
          Placement(world.spec_, world.shards_).ShareOf(world.spec_, shard).variables;
      for (auto& [name, piece] : pieces) piece = Tensor::Zeros(piece.dtype(), piece.shape());
      server::Objects objects = {{"m", HostedModel::Create(world.spec_, std::move(pieces), 1,
                                                           on.runtime, on.TiesOf("m", 1))}};
      if (shard == 0) {
        objects["a"] = HostedDense::Create({.dtype = DType::kFloat64, .reduction = Reduction::kSum},
                                           2, on.runtime);
      }
      on.member->Install(/*lineage=*/1, std::move(objects));
      if (shard > 0) world.places_[world.PrimaryOf(shard)]->RunAll();
    }
    member->NoteRestored(generation);
  }
};

SimulatedPairs::SimulatedPairs(History& history, ModelSpec spec, int shards)
    : history_(history), spec_(std::move(spec)), shards_(shards) {
  for (int place = 0; place < 2 * shards; ++place)
    places_.push_back(std::make_unique<Node>(*this, place));
  Heal();
}

SimulatedPairs::~SimulatedPairs() {
  for (auto& node : places_) node.reset();
}

SimulatedPairs::Node& SimulatedPairs::SomeNode() { return *history_.OneOf(places_); }

SimulatedPairs::Node* SimulatedPairs::Find(uint64_t id) const {
  for (const auto& node : places_) {
    if (node && node->contact.id == id) return node.get();
  }
  return nullptr;
}

int SimulatedPairs::PrimaryOf(int shard) const {
  const Node* primary = seats_.contains(shard) ? Find(seats_.at(shard).primary.id) : nullptr;
  return primary != nullptr ? primary->place : 2 * shard;
}

std::shared_ptr<Stream> SimulatedPairs::Send(int place, const CallId& id, v1::AnyRequest request,
                                             const wire::PayloadWriter& payload, bool eagerly) {
  Node& node = *places_[place];
  if (node.is_frozen) return nullptr;
  if (node.member->is_primary() && PrimaryOf(place / 2) != place)
    history_.Reached("a call reached a primary that had been deposed");
  history_.Log(absl::StrFormat("call %d.%d.%d reaches daemon %d", id.lane, id.sequence, id.attempt,
                               node.contact.id));
  auto stream = Stream::Open(node.daemon, id, std::move(request), payload, eagerly);
  std::erase_if(node.streams, std::mem_fn(&std::weak_ptr<Stream>::expired));
  node.streams.push_back(stream);
  return stream;
}

void SimulatedPairs::RunMember() {
  Node& node = SomeNode();
  if (node.is_frozen) return;
  history_.Percent(50) ? node.thread.RunOne() : node.thread.RunAll();
  if (node.is_over) Replace(node);
}

void SimulatedPairs::RunExecutor() {
  if (Node& node = SomeNode(); !node.is_frozen) node.fake.executor.RunOne();
}

bool SimulatedPairs::CanTalk(const Node* from, const Node* to) const {
  if (to == nullptr || to->is_frozen) return false;
  // What a dead daemon had got on its way still arrives.
  return from == nullptr ||
         (!from->is_frozen && !cut_.contains(std::minmax(from->contact.id, to->contact.id)));
}

void SimulatedPairs::DeliverLetter() {
  std::vector<std::pair<uint64_t, uint64_t>> busy;
  for (const auto& [ends, link] : links_) {
    if (!link.letters.empty() && CanTalk(Find(ends.first), Find(ends.second))) busy.push_back(ends);
  }
  if (busy.empty()) return;
  const auto [from, to] = history_.OneOf(busy);
  Deliver(from, to);
}

void SimulatedPairs::Deliver(uint64_t from, uint64_t to) {
  auto& letters = links_.at({from, to}).letters;
  failover::Letter letter =
      test::Must(failover::Unpack(letters.front().first, std::move(letters.front().second)));
  letters.pop_front();
  history_.Log(absl::StrFormat("daemon %d gets letter %d from %d", to, letter.index(), from));
  if (const auto* rows = std::get_if<failover::letter::ImageOfRows>(&letter)) {
    if (rows->rows.ids.size() > 0) history_.Reached("a standby was sent rows");
  }
  const auto lease = leases_.find(from);
  const Node* sender = Find(from);
  if (sender == nullptr && lease == leases_.end()) return;
  Find(to)->member->Receive(sender != nullptr ? sender->contact : lease->second.daemon.contact,
                            std::move(letter));
}

void SimulatedPairs::ServeEtcd() { Serve(SomeNode(), /*reliably=*/false); }

void SimulatedPairs::Serve(Node& node, bool reliably) {
  if (node.is_frozen || node.is_cut_from_etcd || (!node.proposal && now_ < node.next_read)) return;
  leases_[node.contact.id] = {{node.contact, node.daemon.shard.index}, now_ + kSimulatedLease};
  if (const std::optional<Proposal> proposal = std::exchange(node.proposal, std::nullopt)) {
    if (!reliably && history_.Percent(15)) return late_.push_back(*proposal);
    Land(*proposal);
  }
  if (!reliably && history_.Percent(15)) return;  // The answer is lost.
  failover::View view = {.shards = seats_, .lease_ends = node.fake.clock.Now() + kSimulatedLease};
  for (const auto& [id, lease] : leases_) {
    if (now_ < lease.ends) view.present.push_back(lease.daemon);
  }
  node.next_read = now_ + absl::Milliseconds(500);
  node.member->Hear(std::move(view));
}

void SimulatedPairs::Land(const Proposal& proposal) {
  const auto is_present = [&](uint64_t id) {
    return leases_.contains(id) && now_ < leases_[id].ends;
  };
  failover::Seats& seats = seats_[proposal.shard];
  if (seats.revision != proposal.seats.revision || std::ranges::any_of(proposal.absent, is_present))
    return;
  const Node* deposed = Find(seats.primary.id);
  if (deposed != nullptr && seats.primary != proposal.seats.primary && !deposed->is_leaving)
    history_.Reached("a primary that still lived was deposed");
  if (seats.standby.id != 0 && seats.primary == proposal.seats.primary &&
      proposal.seats.standby.id == 0)
    history_.Reached("a primary went on alone");
  seats = proposal.seats;
  seats.revision = ++revision_;
  history_.Log(absl::StrFormat("etcd: shard %d has the primary %d and the standby %d",
                               proposal.shard, seats.primary.id, seats.standby.id));
}

void SimulatedPairs::LandLateProposal() {
  if (late_.empty()) return;
  std::swap(history_.OneOf(late_), late_.back());
  if (seats_[late_.back().shard].revision == late_.back().seats.revision)
    history_.Reached("a proposal took effect late");
  Land(late_.back());
  late_.pop_back();
}

void SimulatedPairs::PassTime() {
  Pass(absl::Milliseconds(history_.Between(1, 400)));
  while (now_ > faults_began_ + kLongestFault) HealOne();
}

void SimulatedPairs::Pass(absl::Duration duration) {
  now_ += duration;
  history_.Log("time passes");
  for (auto& [ends, link] : links_) {
    const Node* from = Find(ends.first);
    if (from != nullptr && CanTalk(from, Find(ends.second))) link.last_heard = now_;
  }
  for (const auto& node : places_) node->fake.clock.Advance(duration);
}

// A proposal of its own that is under way could still leave the shard to it alone.
bool SimulatedPairs::CanSpare(const Node& node) const {
  const Node& other = *places_[node.place ^ 1];
  const failover::Seats& seats = seats_.at(node.daemon.shard.index);
  return (seats.primary == other.contact || seats.standby == other.contact) && !other.is_over &&
         !other.is_leaving && !node.is_leaving &&
         std::ranges::none_of(late_, [&](const Proposal& one) {
           return one.from == node.contact.id && one.seats.revision == seats.revision;
         });
}

void SimulatedPairs::Replace(Node& node) {
  const uint64_t id = node.contact.id;
  const int place = node.place;
  history_.Log(absl::StrFormat("daemon %d is replaced by %d", id, last_id_ + 1));
  places_[place].reset();
  std::erase_if(links_, [&](const auto& entry) {
    return Find(entry.first.first) == nullptr &&
           (Find(entry.first.second) == nullptr || entry.second.letters.empty());
  });
  for (auto& [ends, link] : links_) {
    if (ends.second == id) link.letters.clear();
    if (ends.first == id) link.letters.resize(history_.Between(0, std::ssize(link.letters)));
  }
  places_[place] = std::make_unique<Node>(*this, place);
}

void SimulatedPairs::Kill() {
  Node& node = SomeNode();
  if (!CanSpare(node)) return;
  if (history_.Percent(30)) vanished_.insert(node.contact.id);
  Replace(node);
  for (const auto& other : places_) other->member->Reconsider();
}

void SimulatedPairs::KillPrimaries() {
  for (int shard = 0; shard < shards_; ++shard) {
    if (Node& primary = *places_[PrimaryOf(shard)]; CanSpare(primary)) Replace(primary);
  }
}

void SimulatedPairs::HandOver() {
  Node& node = SomeNode();
  if (!CanSpare(node)) return;
  history_.Log(absl::StrFormat("daemon %d is told to leave", node.contact.id));
  node.is_leaving = true;
  // One that is left alone would now write its last checkpoint. Here it only trains on.
  node.member->Leave([] {});
}

void SimulatedPairs::Freeze() {
  Node& node = SomeNode();
  history_.Log(absl::StrFormat("daemon %d freezes", node.contact.id));
  node.is_frozen = true;
}

void SimulatedPairs::CutLink() {
  const Node& node = SomeNode();
  const uint64_t other = (history_.Percent(80) ? *places_[node.place ^ 1] : SomeNode()).contact.id;
  history_.Log(absl::StrFormat("daemons %d and %d are cut apart", node.contact.id, other));
  cut_.insert(std::minmax(node.contact.id, other));
}

void SimulatedPairs::CutFromEtcd() {
  const bool is_down = history_.Percent(30);
  history_.Log(is_down ? "etcd is down" : "a daemon is cut from etcd");
  SomeNode().is_cut_from_etcd = true;
  for (const auto& node : places_) node->is_cut_from_etcd |= is_down;
}

void SimulatedPairs::HealOne() {
  Node& node = SomeNode();
  history_.Log(absl::StrFormat("daemon %d is healed", node.contact.id));
  node.is_frozen = node.is_cut_from_etcd = false;
  if (!cut_.empty()) cut_.erase(cut_.begin());
  const auto is_faulty = [](const auto& one) { return one->is_frozen || one->is_cut_from_etcd; };
  if (cut_.empty() && std::ranges::none_of(places_, is_faulty)) faults_began_ = now_;
}

void SimulatedPairs::Settle() {
  for (bool is_busy = true; std::exchange(is_busy, false) && !history_.failed();) {
    for (const auto& node : places_) {
      Serve(*node, /*reliably=*/true);
      is_busy |= !node->is_idle();
      node->RunAll();
      if (node->is_over) Replace(*node);
    }
    for (const auto& [ends, link] : links_) {
      for (; !link.letters.empty() && Find(ends.second) != nullptr; is_busy = true)
        Deliver(ends.first, ends.second);
    }
  }
}

void SimulatedPairs::Heal() {
  history_.Log("all is healed");
  cut_.clear();
  late_.clear();
  for (const auto& node : places_) node->is_frozen = node->is_cut_from_etcd = false;
  const auto is_paired = [&](const auto& node) {
    const failover::Seats& seats = seats_[node->daemon.shard.index];
    const bool stays_alone = places_[node->place ^ 1]->is_leaving;
    return stays_alone || seats.primary == node->contact || seats.standby == node->contact;
  };
  for (int turns = 0; !history_.failed(); ++turns) {
    Pass(absl::Milliseconds(300));
    Settle();
    if (turns > 1 && std::ranges::all_of(places_, is_paired) &&
        places_[PrimaryOf(0)]->member->generation() != 0)
      break;
    history_.Expect(turns < 100, "every shard gets a standby again");
  }
  faults_began_ = now_;
}

}  // namespace gradpool::simulation
