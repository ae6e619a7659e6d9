#include "model/ledger/ledger.h"

#include <algorithm>
#include <vector>

#include "base/status.h"
#include "base/text/text.h"
#include "spec/validation.h"

namespace gradpool {
namespace {

absl::Status TooMany() {
  return Failure(absl::StatusCode::kResourceExhausted, "a model keeps at most %d datasets",
                 kMaxDatasets);
}

}  // namespace

absl::Status Ledger::Validate(const State& state) {
  if (state.size() > kMaxDatasets) return TooMany();
  for (const auto& [name, data] : state) {
    GP_RETURN_IF_ERROR(ValidateName(name, "a dataset's name"));
    GP_RETURN_IF_ERROR(WithContext(gradpool::Validate(data), "data " + Quote(name)));
  }
  return absl::OkStatus();
}

Ledger::Ledger(const State& state, int64_t step) : published_(step) {
  for (const auto& [name, data] : state) books_.emplace(name, data);
  Publish(step);
}

Ledger::State Ledger::state() const {
  State state;
  for (const auto& [name, book] : books_) state[name] = book.state();
  return state;
}

std::map<std::string, EpochCount> Ledger::counts() const {
  std::map<std::string, EpochCount> counts;
  for (const auto& [name, book] : books_) counts[name] = book.count();
  return counts;
}

absl::Status Ledger::Check(const std::string& name, const BatchRequest& request) const {
  if (const absl::Status status = gradpool::Validate(request); !status.ok()) {
    return WithContext(status, "data " + Quote(name));
  }
  const auto book = books_.find(name);
  if (book != books_.end()) return CheckSameDataset(name, book->second.dataset(), request.dataset);
  return books_.size() < kMaxDatasets ? ValidateName(name, "a dataset's name") : TooMany();
}

Book& Ledger::Open(const std::string& name, const Dataset& dataset) {
  const auto [entry, is_new] = books_.try_emplace(name, DataState{dataset});
  if (is_new) entry->second.Publish(published_);
  return entry->second;
}

bool Ledger::MayCount(const std::string& worker, const BatchRequests& requests,
                      absl::FunctionRef<bool(const std::string&)> is_awaited) const {
  for (const auto& [name, request] : requests) {
    const auto book = books_.find(name);
    if (book == books_.end()) continue;
    const SpanSet trained(request.trained);
    if (!book->second.IsUntrained(trained)) return false;
    for (const auto& [other, reader] : book->second.readers()) {
      if (reader.kept.empty() || other == worker) continue;
      if (is_awaited(other) && !reader.kept.Intersect(trained).empty()) return false;
    }
  }
  return true;
}

void Ledger::Count(const BatchRequests& requests, int64_t step) {
  for (const auto& [name, request] : requests) {
    Open(name, request.dataset).Count(SpanSet(request.trained), step);
  }
}

void Ledger::Uncount(const std::string& worker, const BatchRequests& requests, int64_t step) {
  for (const auto& [name, request] : requests)
    books_.at(name).Uncount(worker, SpanSet(request.trained), step);
}

void Ledger::Free(const std::string& worker, const BatchRequests& requests) {
  for (const auto& [name, request] : requests) {
    if (const auto book = books_.find(name); book != books_.end() && !request.only_trained) {
      book->second.Free(worker, SpanSet(request.trained));
    }
  }
}

void Ledger::Publish(int64_t step) {
  published_ = step;
  for (auto& [name, book] : books_) book.Publish(step);
}

void Ledger::FreeQueued(const std::string& worker) {
  for (auto& [name, book] : books_) {
    const auto reader = book.readers().find(worker);
    if (reader != book.readers().end()) book.Free(worker, SpanSet(reader->second.queued));
  }
}

void Ledger::Forget(const std::string& worker) {
  for (auto& [name, book] : books_) book.Forget(worker);
}

absl::Time Ledger::Expire(absl::FunctionRef<absl::Time(const std::string&, absl::Time)> end_of,
                          absl::Time now) {
  absl::Time next = absl::InfiniteFuture();
  for (auto& [name, book] : books_) {
    std::vector<std::string> expired;
    for (const auto& [worker, reader] : book.readers()) {
      const absl::Time end = end_of(worker, reader.last_asked);
      end <= now ? expired.push_back(worker) : void(next = std::min(next, end));
    }
    for (const std::string& worker : expired) book.Forget(worker);
  }
  return next;
}

}  // namespace gradpool
