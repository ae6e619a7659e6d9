// What a decision asks of every shard, and what a shard has ready for it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "accumulator/conditional_accumulator.h"
#include "model/engine/share.h"

namespace gradpool {

class Engine;

// Shards that carry out the same orders in the same sequence hold shares of the same model. An
// order has no tensors: it names a call, of which each shard has staged its own Part.
struct Order {
  enum class Kind {
    kAdd,     // The call's push counts.
    kDrop,    // It does not, and its memory is freed while the call waits on.
    kFlush,   // The step ends.
    kChange,  // The call's change is made.
    kServe,   // The call is answered from the share, as that is now.
    kSave,    // The share, as it is now, goes into the next checkpoint.
    kForget,  // The model is gone, and no order follows.
    kCopy,    // The pushes that were added since the last such order go to the standby, summed.
    kTend,    // The tables take their options, and drop the rows that those no longer allow.
  };

  // Whether it is carried out with no Part.
  bool stands_alone() const { return kind == Kind::kFlush || kind == Kind::kTend; }

  Kind kind;
  // The call, as the other shards know it, and the number of the record that it began with.
  CallId call;
  uint64_t record = 0;
  uint64_t incarnation = 0;

  // For kAdd.
  double discount = 1;
  std::vector<std::string> outdated;  // Buffers to leave out, since they have been edited.
  bool is_awaited = false;            // The sender waits for the step's end, and can lend memory.

  // For kFlush.
  int64_t count = 0;
  Parameters::Update update = {};

  // For kCopy: the flush follows, and the step has no other pushes.
  bool is_whole_step = false;

  int64_t date = 0;                     // The job's, or 0.
  std::map<std::string, Table> tables;  // For kTend: those of the whole model.
};

// What the shards found when they staged their parts of a call.
struct Findings {
  void Add(const Findings& other) {
    refusal.Update(other.refusal);
    size.Add(other.size);
  }

  // Why a part cannot be used. The decision reports it, unless the call is a retry or a stale push.
  absl::Status refusal;
  // For a push: shard 0's check of its dtypes, as Freshness wants it, and how large it is.
  absl::Status type;
  PushSize size;
};

// What a standby needs, besides an order, to change its share as its primary does.
struct Cargo {
  struct Assigned {
    NamedTensors values;
  };
  struct Sighted {  // By a lookup that may create rows.
    NamedTensors ids;
  };
  struct Imported {
    std::string table;
    TableRows rows;
  };
  struct Deleted {
    std::string table;
    Tensor ids;
  };
  struct SetAside {  // For a warm start.
    uint64_t id = 0;
    ModelSpec target;
  };

  std::variant<std::monostate, CopiedSum, Assigned, VariableEdit, ModelState, Sighted, Imported,
               Deleted, SetAside>
      what;
};

// One shard's part of a call: checked, with its memory, and ready for whatever is decided. Nothing
// that an order does with a part may fail, since other shards have carried the order out already.
struct Part {
  Findings found;

  std::optional<ConditionalAccumulator<BundleKind>::Offer> push;
  // For the rows that the push may create. Release it, with no lock held, once the push is decided.
  Charge growth;

  // For kChange and kCopy. It only queues work.
  std::function<void(Engine&, const Order&)> change;

  // For kServe and kSave, on the strand. `serve_bytes` is as for Strand.
  std::function<void(absl::StatusOr<Share*>)> serve;
  size_t serve_bytes = 0;

  // Left empty on a daemon that can have no standby, since it keeps the tensors from being reused.
  Cargo cargo;
};

}  // namespace gradpool
