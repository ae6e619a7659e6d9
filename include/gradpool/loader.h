// Shares out a dataset among a model's workers, so that each batch of an epoch is in exactly one
// step, whatever is stale, killed or restored on the way.
//
//   Loader loader = model.OpenLoader({.size = 60000, .batch_size = 128}).value();
//   for (int epoch = 0; epoch < 10; ++epoch) {
//     while (const std::optional<Batch> batch = loader.Next().value()) {
//       if (batch->step > now.step) now = model.Pull().value();
//       now = model.Step(GradientsAt(now.variables, batch->indices), now.step).value();
//     }
//   }
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradpool/call_options.h"
#include "gradpool/results.h"

namespace gradpool {

namespace client {
class Feed;
struct Hand;
struct Handle;
}  // namespace client

// Samples that are read together: a batch, or for a stream at most a batch, from one file.
struct Piece {
  Span span;
  int64_t file = 0;   // For a stream: the file's place in the caller's list,
  int64_t first = 0;  // and how many of its samples come before these.
};

struct Batch {
  int64_t epoch = 0;             // It is earlier than the loader's if that epoch still lacked it.
  std::vector<int64_t> indices;  // Of its samples, unless the data is a stream.
  std::vector<Piece> pieces;
  // No other batch is in hand, so a sum of gradients begins here. Discard any that is unpushed: it
  // has gone stale, and its batches have been given back.
  bool is_first = true;
  int64_t step = 0;  // The newest step that this worker has heard of.
  uint64_t ticket = 0;
};

// A pass serves its epoch, and what earlier ones still lack. It ends when they are counted, or when
// no batch is free and some that were handed out have not been pushed: the step then waits for that
// push. With nothing in hand it waits for the others, and no step waits for it.
//
// Copies are the same loader. Use it from one thread at a time; pushes may come from any.
class Loader {
 public:
  // Returns how many of the piece's samples the file has, and keeps those for the batch.
  using Read = std::function<absl::StatusOr<int64_t>(const Piece&)>;

  // That of the pass in progress or to come. It begins at 0, and rises when a pass ends.
  int64_t epoch() const;
  absl::Status SetEpoch(int64_t epoch) const;

  // The next batch, which is then in hand until this handle's next push. No value ends the pass.
  // A stream needs `read`.
  absl::StatusOr<std::optional<Batch>> Next(const Read& read = nullptr,
                                            const CallOptions& options = {}) const;

  // Ends a pass early, and gives back what was not handed out. Of the batches in hand, all but the
  // first `keep` are given back too. If `keep` is 0, a push that comes before another batch is
  // handed out still names them.
  absl::Status PutBack(int64_t keep, const CallOptions& options = {}) const;
  int64_t num_in_hand() const;

  // ---- The steps of Next, for a caller that reads in the background ----

  struct Awaited {
    enum class Outcome {
      kMore,   // Draw has a batch, or will have once what is planned has been delivered.
      kEnded,  // The pass is over.
      kStale,  // The batches in hand had gone stale, and have been given back. Ask again.
      kBusy,   // It would have had to wait.
    };
    Outcome outcome;
    std::optional<Bookmark> job;  // What a pull would give, if the server was asked.
  };

  // How many pieces are read ahead, and for a stream by how many readers.
  //
  // For a worker of several `ranks`, Draw gives a batch for each at once, as the pieces of one
  // Batch. If there are too few it gives a divisor of that number, and a short batch comes alone.
  // So ranks that repeat each batch equally often still have the right mean.
  void ReadAhead(int64_t pieces, int64_t readers, int64_t ranks = 1) const;
  // `unpushed` is the result at which the batches in hand were trained on, by default the one that
  // this handle had when it was asked for the batch after them.
  absl::StatusOr<Awaited> Await(bool wait, const std::optional<Bookmark>& unpushed = std::nullopt,
                                const CallOptions& options = {}) const;
  // The next piece for a reader, if there is one. Each reader stays with its file.
  std::optional<Piece> Plan(int64_t reader) const;
  std::vector<int64_t> IndicesOf(const Piece& piece) const;
  // Returns whether the piece's `count` samples are still wanted.
  bool Deliver(const Piece& piece, int64_t count) const;
  // A batch of delivered pieces, with no indices. It is in hand only once it has been begun.
  std::optional<Batch> Draw() const;
  void Begin(uint64_t ticket) const;

 private:
  friend class Model;
  Loader(std::shared_ptr<client::Handle> handle, std::shared_ptr<client::Feed> feed);

  std::shared_ptr<client::Handle> handle_;
  std::shared_ptr<client::Feed> feed_;
};

// Makes batches of a stream's samples. All but an epoch's last are full, whatever the files'
// lengths.
template <typename Sample>
class StreamLoader {
 public:
  // Returns the piece's samples, or fewer if its file ends. They must be the same for every caller.
  // A piece mostly goes on where the last one ended.
  using Read = std::function<absl::StatusOr<std::vector<Sample>>(const Piece&)>;
  struct Samples : Batch {
    std::vector<Sample> samples;
  };

  StreamLoader(Loader loader, Read read) : loader_(std::move(loader)), read_(std::move(read)) {}

  absl::StatusOr<std::optional<Samples>> Next(const CallOptions& options = {}) {
    const auto keep = [this](const Piece& piece) -> absl::StatusOr<int64_t> {
      auto samples = read_(piece);
      if (!samples.ok()) return samples.status();
      int64_t position = piece.span.begin;
      for (Sample& sample : *samples)
        kept_.emplace(Key(piece.span.epoch, position++), std::move(sample));
      return std::ssize(*samples);
    };
    absl::StatusOr<std::optional<Batch>> batch = loader_.Next(keep, options);
    if (!batch.ok()) return batch.status();
    if (!*batch) {
      kept_.clear();
      return std::nullopt;
    }
    Samples result = {**std::move(batch)};
    for (const Piece& piece : result.pieces) {
      for (int64_t position = piece.span.begin; position < piece.span.end; ++position) {
        result.samples.push_back(std::move(kept_.extract({piece.span.epoch, position}).mapped()));
      }
    }
    return result;
  }

 private:
  using Key = std::pair<int64_t, int64_t>;  // An epoch and a position.

  Loader loader_;
  Read read_;
  std::map<Key, Sample> kept_;
};

}  // namespace gradpool
