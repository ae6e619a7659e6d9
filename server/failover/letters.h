// What daemons that share an etcd say to each other.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "server/failover/entry.h"
#include "server/registry.h"

namespace gradpool::failover {

// Raise it with any change to what a letter holds, or to what a record leads to. Daemons of
// different releases work together only if it is the same.
inline constexpr uint32_t kLetterFormat = 2;

// One life of a daemon. A restart gives it another id.
struct Contact {
  uint64_t id = 0;  // 0 is nobody.
  std::string address;

  bool operator==(const Contact&) const = default;
};

namespace letter {

// etcd has news.
struct Poke {};

// ---- To a primary from its standby ----

// Repeated until etcd lists the sender as the standby.
struct Join {
  bool has_begun = false;  // It holds some of this primary's state.
  bool saves = false;
  int shard_count = 1;
  int64_t checkpoint = 0;  // The newest in its folder.
  uint64_t folder_id = 0;
};

struct Have {
  uint64_t index = 0;     // All entries up to this one.
  bool is_whole = false;  // And the whole image.
};

// One letter of the image has been taken in.
struct Absorbed {};

struct Filed {
  absl::Status outcome;
  std::map<int64_t, std::string> manifests;  // For a List.
};

// ---- To a standby from its primary ----

struct ImageBegins {
  uint64_t lineage = 0;
  uint64_t confirmed = 0;  // The image has the entries up to this one.
  server::Registry::Answers answers;
};

struct ImageOfObject {
  ObjectImage image;
};

struct ImageOfRows {
  uint64_t model = 0;
  std::string table;
  TableRows rows;
};

struct ImageEnds {};

struct Entries {
  std::vector<Entry> entries;
  uint64_t confirmed = 0;
};

// Work on the standby's data folder.
struct Filing {
  enum class Kind {
    kList,    // And take `folder_id` for its own.
    kClear,   // Of `checkpoint`: it is set aside, or removed if it is unfinished.
    kWrite,   // `bytes` at `offset` of the file `name`, which has `size` in the end.
    kLink,    // The file `name` is the file `bytes` of the checkpoint `origin`.
    kFinish,  // `bytes` is the manifest.
    kPrune,   // Those before `checkpoint` that are not in `keep`.
  };

  Kind kind = Kind::kList;
  int64_t checkpoint = 0;
  std::string name;
  uint64_t offset = 0;
  uint64_t size = 0;
  std::string bytes;
  std::set<int64_t> keep;
  uint64_t folder_id = 0;
  int64_t origin = 0;
};

struct Refused {
  std::string why;
};
struct HandOver {};
struct Stop {};

// ---- To a follower from the leader ----

// Begins a generation. The follower takes no entry of an earlier one after it has answered.
struct Survey {
  uint64_t generation = 0;
  int shard_count = 1;
};

// An entry with no index has only orders to add or to drop, which need no confirming.
struct Shared {
  uint64_t generation = 0;
  Entry entry;
};

struct Confirmed {
  uint64_t generation = 0;
  uint64_t index = 0;
};

// ---- To the leader from a follower ----

struct Surveyed {
  uint64_t generation = 0;
  uint64_t lineage = 0;
  uint64_t held = 0;  // As Journal has these two.
  uint64_t last = 0;
};

struct Secured {
  uint64_t generation = 0;
  uint64_t index = 0;
};

struct Squares {
  uint64_t generation = 0;
  uint64_t model = 0;
  double squares = 0;
};

// ---- Either way: a v1::Note ----

struct Note {
  std::string bytes;
};

}  // namespace letter

using Letter =
    std::variant<letter::Poke, letter::Join, letter::Have, letter::Absorbed, letter::Filed,
                 letter::ImageBegins, letter::ImageOfObject, letter::ImageOfRows, letter::ImageEnds,
                 letter::Entries, letter::Filing, letter::Refused, letter::HandOver, letter::Stop,
                 letter::Survey, letter::Shared, letter::Confirmed, letter::Surveyed,
                 letter::Secured, letter::Squares, letter::Note>;

// Otherwise it is between the two daemons of one shard.
inline bool IsBetweenShards(const Letter& letter) {
  static const size_t kFirst = Letter(letter::Survey()).index();
  return letter.index() >= kFirst;
}

}  // namespace gradpool::failover
