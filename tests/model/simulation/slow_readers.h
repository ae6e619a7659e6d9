// Readers that take their time over the variables, as one at the end of a slow link does.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "model/engine/versions.h"
#include "tests/model/simulation/history.h"

namespace gradpool::simulation {

class SlowReaders {
 public:
  explicit SlowReaders(History& history) : history_(history) {}

  // With `has_room`, the budget can keep the reader's version.
  void Begin(Reading reading, bool has_room) {
    Reader reader = {.loan = std::move(reading.loan), .has_room = has_room};
    for (const auto& [name, tensor] : reading.version->variables) {
      reader.pieces.push_back({tensor.data(), tensor.Clone()});
    }
    readers_.push_back(std::move(reader));
  }

  // One of the readers reads one more variable.
  void ReadOn() {
    if (readers_.empty()) return;
    Reader& reader = history_.OneOf(readers_);
    if (const Grip grip = reader.loan(); grip.hold != nullptr) {
      const auto& [data, copy] = reader.pieces.back();
      history_.Log("a slow reader reads on");
      history_.Expect(std::memcmp(data, copy.data(), copy.byte_size()) == 0,
                      "Untorn: a variable has changed under its reader");
      reader.pieces.pop_back();
    } else {
      history_.Reached("a reader is overtaken");
      history_.Expect(!reader.has_room, "Unblocked: a reader has lost a version that had room");
      reader.pieces.clear();
    }
    std::erase_if(readers_, [](const Reader& done) { return done.pieces.empty(); });
  }

  size_t size() const { return readers_.size(); }
  void Clear() { readers_.clear(); }

 private:
  struct Piece {
    const std::byte* data;
    Tensor copy;
  };

  struct Reader {
    Loan loan;
    bool has_room;
    std::vector<Piece> pieces;
  };

  History& history_;
  std::vector<Reader> readers_;
};

}  // namespace gradpool::simulation
