// A push's gradients into its messages, compressed as the client has asked.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "base/threads/mutex.h"
#include "gradpool/spec.h"
#include "gradpool/transport.h"
#include "gradpool/v1/calls.pb.h"
#include "wire/frames/payload.h"

namespace gradpool::client {

// What packing has left out of a handle's accepted pushes, times their weights. Thread-safe.
class Leftovers {
 public:
  using Values = std::map<std::pair<int, std::string>, Tensor>;  // By shard and variable.

  // A push takes them all, so that pushes on other threads do not send them too. Those from
  // another incarnation belong to other weights, and are dropped.
  Values Take(uint64_t incarnation);
  void Add(Values values, uint64_t incarnation);

  std::atomic<float> last_weight = 0;  // Of the last push that was packed and accepted.

 private:
  Mutex mu_;
  Values values_ ABSL_GUARDED_BY(mu_);
  uint64_t incarnation_ ABSL_GUARDED_BY(mu_) = 0;
};

// For one push. Unless it is told that the push was accepted, the leftovers stay as they were.
class Compressor {
 public:
  // The first three must outlive it.
  Compressor(const Compression& compression, const ModelSpec& spec, Leftovers& leftovers,
             uint64_t incarnation, double weight);
  ~Compressor();
  Compressor(const Compressor&) = delete;
  Compressor& operator=(const Compressor&) = delete;

  // Call it for each shard's share, in their order.
  void Encode(const NamedGradients& share, wire::PayloadWriter& payload, v1::PushRequest& push);
  void Accepted();

 private:
  wire::Rounding RoundingOf(const std::string& name) const;
  // The gradient and its leftovers, if it is to be packed.
  std::optional<Tensor> ToPack(const std::string& name, const Tensor& gradient) const;
  void Pack(const std::string& name, Tensor values, wire::PayloadWriter& payload,
            v1::Gradient& message);

  const Compression& compression_;
  const ModelSpec& spec_;
  Leftovers& leftovers_;
  const uint64_t incarnation_;
  const float weight_;
  const bool packs_;
  int shard_ = 0;
  Leftovers::Values before_;
  Leftovers::Values after_;
};

class SegmentPool;

// Makes float32 again what the server has rounded, in one of the `segments` if there are any.
void Widen(const ModelSpec& spec, NamedTensors& tensors, SegmentPool* segments = nullptr);

}  // namespace gradpool::client
