#include "spec/dataset.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/scramble.h"
#include "base/status.h"
#include "base/text/text.h"
#include "spec/spans.h"

namespace gradpool {
namespace {

constexpr int64_t kMaxPositions = int64_t{1} << 62;
constexpr int64_t kMaxBatchSize = int64_t{1} << 31;
constexpr int64_t kMostWanted = int64_t{1} << 20;
constexpr uint64_t kRounds = 6;
// A Feistel network on fewer bits makes only a few of the orders that there are.
constexpr int kLeastHalfBits = 3;

absl::Status InRange(const char* name, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return InvalidArgument("%s is %d, and must be %d to %d", name, value, least, most);
}

absl::Status ValidateEpochs(const std::vector<Interval>& epochs) {
  for (const Interval& interval : epochs) {
    GP_RETURN_IF_ERROR(InRange("an epoch", interval.begin, 0, kMaxEpoch));
    GP_RETURN_IF_ERROR(
        InRange("the end of some epochs", interval.end, interval.begin, kMaxEpoch + 1));
  }
  return absl::OkStatus();
}

absl::Status ValidateSpans(const Dataset& dataset, const std::vector<Span>& spans) {
  const int64_t last = EndOfEpoch(dataset);
  const auto is_boundary = [&](int64_t position) {
    return dataset.is_stream || position % dataset.batch_size == 0 || position == last;
  };
  for (const Span& span : spans) {
    GP_RETURN_IF_ERROR(InRange("an epoch", span.epoch, 0, kMaxEpoch));
    if (span.begin < 0 || span.begin >= span.end || span.end > last || !is_boundary(span.begin) ||
        !is_boundary(span.end)) {
      return InvalidArgument("the positions %d to %d are not batches of an epoch that has %d",
                             span.begin, span.end, last);
    }
  }
  return absl::OkStatus();
}

std::string Show(const Dataset& dataset) {
  return absl::StrFormat(
      "%d %s, batch_size %d, %s%s", dataset.size, dataset.is_stream ? "files" : "samples",
      dataset.batch_size,
      absl::StrFormat("%sseed %d", dataset.shuffle ? "" : "no shuffle, ", dataset.seed),
      dataset.drop_last ? ", drop_last" : "");
}

}  // namespace

absl::Status Validate(const Dataset& dataset) {
  GP_RETURN_IF_ERROR(
      dataset.is_stream
          ? InRange("the number of files", dataset.size, 0, kMaxPositions / kFilePositions)
          : InRange("the number of samples", dataset.size, 0, kMaxPositions));
  return InRange("batch_size", dataset.batch_size, 1, kMaxBatchSize);
}

absl::Status Validate(const BatchRequest& request) {
  GP_RETURN_IF_ERROR(Validate(request.dataset));
  GP_RETURN_IF_ERROR(InRange("the epoch", request.epoch, 0, kMaxEpoch));
  GP_RETURN_IF_ERROR(InRange("the number of batches wanted", request.wanted, 0, kMostWanted));
  GP_RETURN_IF_ERROR(ValidateEpochs(request.epochs));
  if (!request.dataset.is_stream && !request.absent.empty()) {
    return InvalidArgument("only a stream can have positions that are absent");
  }
  for (const auto* spans : {&request.trained, &request.kept, &request.queued, &request.absent}) {
    GP_RETURN_IF_ERROR(ValidateSpans(request.dataset, *spans));
  }
  return absl::OkStatus();
}

absl::Status Validate(const DataState& state) {
  GP_RETURN_IF_ERROR(Validate(state.dataset));
  GP_RETURN_IF_ERROR(ValidateEpochs(state.epochs));
  GP_RETURN_IF_ERROR(ValidateSpans(state.dataset, state.lacking));
  const IntervalSet begun(state.epochs);
  for (const Span& span : state.lacking) {
    if (begun.Contains(span.epoch)) continue;
    return InvalidArgument("epoch %d lacks batches, but has not been begun", span.epoch);
  }
  return InRange("finished_at", state.finished_at, 0, INT64_MAX);
}

absl::Status CheckSameDataset(const std::string& name, const Dataset& known, const Dataset& given) {
  if (known == given) return absl::OkStatus();
  return InvalidArgument(
      "the job's data %s has %s, but this loader has %s. Give every worker the same data, batch "
      "size "
      "and seed, or give this loader another name",
      Quote(name), Show(known), Show(given));
}

int64_t EndOfEpoch(const Dataset& dataset) {
  if (dataset.is_stream) return dataset.size * kFilePositions;
  return dataset.size - (dataset.drop_last ? dataset.size % dataset.batch_size : 0);
}

EpochOrder::EpochOrder(const Dataset& dataset, int64_t epoch)
    : size_(dataset.size),
      key_(Scramble(Scramble(dataset.seed + 1) + epoch)),
      half_bits_(dataset.shuffle
                     ? std::max(kLeastHalfBits, (static_cast<int>(std::bit_width(size_)) + 1) / 2)
                     : 0) {}

// A Feistel network permutes all numbers of so many bits. Applying it until the result is in range
// permutes the range.
int64_t EpochOrder::operator[](int64_t place) const {
  if (half_bits_ == 0) return place;
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  auto number = static_cast<uint64_t>(place);
  do {
    uint64_t left = number >> half_bits_;
    uint64_t right = number & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (Scramble(key_ + right * kRounds + round) & mask));
    }
    number = left << half_bits_ | right;
  } while (number >= size_);
  return static_cast<int64_t>(number);
}

}  // namespace gradpool
