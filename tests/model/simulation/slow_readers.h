// Readers that take their time over the variables, as one at the end of a slow link does.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "model/versions.h"
#include "tests/model/simulation/history.h"

namespace gradpool::simulation {

class SlowReaders {
 public:
  explicit SlowReaders(History& history) : history_(history) {}

  void Begin(Reading reading) {
    Reader reader = {.loan = std::move(reading.loan), .is_oldest = readers_.empty()};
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
      history_.Expect(!reader.is_oldest, "the oldest reader has lost its version");
      reader.pieces.clear();
    }
    std::erase_if(readers_, [](const Reader& done) { return done.pieces.empty(); });
  }

  bool empty() const { return readers_.empty(); }
  void Clear() { readers_.clear(); }

 private:
  struct Piece {
    const std::byte* data;
    Tensor copy;
  };

  struct Reader {
    Loan loan;
    bool is_oldest;
    std::vector<Piece> pieces;
  };

  History& history_;
  std::vector<Reader> readers_;
};

}  // namespace gradpool::simulation
