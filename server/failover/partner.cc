#include "server/failover/partner.h"

#include <algorithm>
#include <utility>

namespace gradpool::failover {
namespace {

// Clients learn a new standby's address with their heartbeats, and must have it before it counts.
constexpr absl::Duration kTimeToBeKnown = absl::Milliseconds(600);
constexpr int kImageLettersAhead = 2;

// The rows of a model that was taken back from a checkpoint are in no entry. Nor are those of a
// warm start, which a standby has only if they are among the `set_aside` that it was told of.
bool LacksRows(const Pending& pending, const std::set<uint64_t>& set_aside) {
  const auto* created = std::get_if<Entry::Created>(&pending.entry.what);
  if (created == nullptr || pending.engine == nullptr) return false;
  return (created->inheritance != 0 && !set_aside.contains(created->inheritance)) ||
         (created->is_from_checkpoint && !pending.engine->spec()->tables.empty());
}

// As the standby's Replica keeps them.
void NoteSetAside(const Entry& entry, std::set<uint64_t>& set_aside) {
  const auto* created = std::get_if<Entry::Created>(&entry.what);
  if (created != nullptr && created->inheritance != 0) set_aside.clear();
  const auto* decided = std::get_if<Entry::Decided>(&entry.what);
  if (decided == nullptr) return;
  for (const Cargo& cargo : decided->cargo) {
    if (const auto* aside = std::get_if<Cargo::SetAside>(&cargo.what)) set_aside.insert(aside->id);
  }
}

bool IsWaitedFor(const Pending& pending) {
  return pending.entry.is_shared || pending.done ||
         std::holds_alternative<Entry::Cut>(pending.entry.what);
}

}  // namespace

Partner::Partner(const Desk& desk, const Journal& journal, Contact contact)
    : desk_(desk),
      journal_(journal),
      contact_(std::move(contact)),
      began_(desk.Now()),
      shipped_(journal.confirmed()),
      told_confirmed_(shipped_) {}

Partner::~Partner() {
  if (on_filed_) on_filed_({absl::UnavailableError("it is no longer the standby")});
}

bool Partner::CanStart(const Journal& journal) {
  return std::ranges::none_of(journal.pending(),
                              [](const auto& one) { return LacksRows(*one, {}); });
}

bool Partner::is_ready() const {
  return has_checkpoints_ && desk_.Now() >= began_ + kTimeToBeKnown;
}

void Partner::Start(Replica& replica) {
  desk_.courier.Send(contact_,
                     letter::ImageBegins{replica.lineage, journal_.confirmed(), replica.answers});
  images_left_ = replica.TakeImages([weak = weak_from_this()](absl::StatusOr<FrozenImage> frozen) {
    const auto self = weak.lock();
    if (self == nullptr) return;
    if (!frozen.ok()) return self->Outdate();
    self->images_.push_back(*std::move(frozen));
    self->SendImage();
  });
  Ship(/*even_so=*/true);
  SendImage();
}

void Partner::Ship(bool even_so) {
  const auto& all = journal_.pending();
  const auto first =
      std::ranges::upper_bound(all, shipped_, {}, [](const auto& one) { return one->entry.index; });
  auto end = first;
  bool is_due = even_so && (first != all.end() || told_confirmed_ != journal_.confirmed());
  std::set<uint64_t> set_aside = set_aside_;
  for (; end != all.end() && (*end)->unprepared == 0; ++end) {
    is_outdated_ |= LacksRows(**end, set_aside);
    NoteSetAside((*end)->entry, set_aside);
    is_due |= IsWaitedFor(**end);
  }
  if (!is_due || is_outdated_) return;
  set_aside_ = std::move(set_aside);
  Letter letter = letter::Entries{.confirmed = told_confirmed_ = journal_.confirmed()};
  for (auto one = first; one != end; ++one) {
    std::get<letter::Entries>(letter).entries.push_back((*one)->entry);
    shipped_ = (*one)->entry.index;
  }
  bytes_owed_ += desk_.courier.Send(contact_, letter);
  SendImage();
}

void Partner::SendOfImage(const Letter& letter) {
  ++unabsorbed_;
  bytes_owed_ -= std::min(bytes_owed_, desk_.courier.Send(contact_, letter));
}

void Partner::SendImage() {
  while (!images_.empty() && !is_reading_rows_ && !is_outdated_) {
    FrozenImage& first = images_.front();
    if (is_first_sent_ && first.tables.tables.empty()) {
      images_.pop_front();
      --images_left_;
      is_first_sent_ = false;
    } else if (unabsorbed_ >= kImageLettersAhead && bytes_owed_ == 0) {
      return;
    } else if (!std::exchange(is_first_sent_, true)) {
      const uint64_t identity = first.image.identity;
      SendOfImage(letter::ImageOfObject{std::exchange(first.image, {identity})});
    } else {
      is_reading_rows_ = true;
      first.tables.tables.begin()->second([post = desk_.post, weak = weak_from_this()](auto rows) {
        post([weak, rows = std::move(rows)] {
          if (const auto self = weak.lock()) self->OnRows(rows);
        });
      });
    }
  }
  if (images_left_ == 0 && unabsorbed_ == 0 && !is_outdated_ && !std::exchange(has_ended_, true))
    desk_.courier.Send(contact_, letter::ImageEnds());
}

void Partner::OnRows(absl::StatusOr<std::optional<TableRows>> rows) {
  if (!rows.ok()) return Outdate();
  is_reading_rows_ = false;
  auto& tables = images_.front().tables.tables;
  if (rows->has_value()) {
    SendOfImage(letter::ImageOfRows{images_.front().image.identity, tables.begin()->first,
                                    **std::move(rows)});
  } else {
    tables.erase(tables.begin());
  }
  SendImage();
}

void Partner::Receive(const Letter& letter) {
  if (const auto* have = std::get_if<letter::Have>(&letter)) {
    acknowledged_ = have->index;
    is_whole_ = have->is_whole;
  } else if (std::holds_alternative<letter::Absorbed>(letter)) {
    --unabsorbed_;
    SendImage();
  } else if (const auto* filed = std::get_if<letter::Filed>(&letter); filed && on_filed_) {
    std::exchange(on_filed_, nullptr)(*filed);
  }
}

void Partner::File(const letter::Filing& filing, OnFiled done) {
  on_filed_ = std::move(done);
  desk_.courier.Send(contact_, filing);
}

}  // namespace gradpool::failover
