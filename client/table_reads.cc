#include "client/table_reads.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text/text.h"
#include "base/threads/clock.h"
#include "spec/tables.h"
#include "tensor/prefetch.h"
#include "tensor/radix_sort.h"
#include "wire/messages/messages.h"

namespace gradpool::client {
namespace {

// A moment of one table. As text, its numbers are in decimal with dots between them.
struct Cursor {
  static absl::StatusOr<Cursor> Parse(const std::string& text) {
    std::vector<uint64_t> numbers;
    bool is_sound = true;
    for (const absl::string_view digits : absl::StrSplit(text, '.'))
      is_sound &= absl::SimpleAtoi(digits, &numbers.emplace_back());
    if (!is_sound || numbers.size() < 3)
      return InvalidArgument("%s is not a cursor; pass that of earlier changes, or none",
                             Quote(text));
    return Cursor{numbers[0], numbers[1], {numbers.begin() + 2, numbers.end()}};
  }
  std::string ToText() const {
    return absl::StrFormat("%d.%d.%s", incarnation, table, absl::StrJoin(editions, "."));
  }

  uint64_t incarnation = 0;
  uint64_t table = 0;              // HashOfName.
  std::vector<uint64_t> editions;  // By shard.
};

// One shard's page.
struct Page {
  TableRows rows;
  Tensor removed;
  int64_t step;
};

// A row of some page, or with no `row` a removal. Pages are numbered in the order of their coming.
struct Record {
  int64_t index;  // The id.
  int32_t page;
  int32_t row;  // -1 for a removal.
};

// The last record of each id, in the order of the ids.
std::vector<Record> LastRecords(const std::vector<Page>& pages) {
  std::vector<Record> records;
  for (int32_t page = 0; page < std::ssize(pages); ++page) {
    for (const int64_t id : pages[page].removed.values<int64_t>())
      records.push_back({id, page, -1});
    int32_t row = 0;
    for (const int64_t id : pages[page].rows.ids.values<int64_t>())
      records.push_back({id, page, row++});
  }
  SortByIndex(std::span(records));
  const auto same_id = [](const Record& a, const Record& b) { return a.index == b.index; };
  records.erase(records.begin(), std::unique(records.rbegin(), records.rend(), same_id).base());
  return records;
}

// No value unless every page has the column, in one form and with a row for each id.
template <typename ColumnOf>
std::optional<Tensor> GatherColumn(const std::vector<Page>& pages, const std::vector<Record>& rows,
                                   ColumnOf column_of) {
  const Tensor* like = column_of(pages.back().rows);
  Shape shape = like->shape();
  if (shape.empty()) return std::nullopt;
  std::vector<const std::byte*> starts;
  for (const Page& page : pages) {
    const Tensor* column = column_of(page.rows);
    shape.front() = page.rows.ids.size();
    if (column == nullptr || column->dtype() != like->dtype() || column->shape() != shape)
      return std::nullopt;
    starts.push_back(column->data());
  }
  shape.front() = std::ssize(rows);
  Tensor gathered = Tensor::Uninitialized(like->dtype(), shape);
  const size_t bytes = rows.empty() ? 0 : gathered.byte_size() / rows.size();
  const auto address = [&](size_t i) { return starts[rows[i].page] + rows[i].row * bytes; };
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kAhead < rows.size()) PrefetchLine(address(i + kAhead));
    std::memcpy(gathered.mutable_data() + i * bytes, address(i), bytes);
  }
  return gathered;
}

// How far the read of one table has got.
class Progress {
 public:
  Progress(const std::string& name, v1::RowsWanted wanted, std::optional<Cursor> since,
           size_t shards)
      : name_(name), wanted_(std::move(wanted)), since_(std::move(since)), shards_(shards) {
    if (since_ && (since_->table != HashOfName(name) || since_->editions.size() != shards))
      since_.reset();
    is_full_ = !since_;
  }

  bool is_full() const { return is_full_; }
  bool is_in_a_pass() const {
    return std::ranges::any_of(latest_, [](const v1::RowPage& page) { return page.rest() != 0; });
  }

  v1::RowsWanted NextRequest(size_t shard) const {
    v1::RowsWanted next = wanted_;
    if (since_) next.set_since(since_->editions[shard]);
    if (latest_.empty()) return next;
    next.set_numbering(latest_[shard].numbering());
    next.set_rest(latest_[shard].rest());
    return next;
  }

  // Returns false if the table has to be read from the start.
  absl::StatusOr<bool> Take(std::vector<Answer>& answers) {
    const v1::PullResponse& first = answers.front().message.pull();
    const bool begins_pass = latest_.empty();
    latest_.clear();
    for (Answer& answer : answers) {
      const auto& tables = answer.message.pull().tables();
      if (!tables.contains(name_))
        return FailedPrecondition("the server is too old to read tables in pages; upgrade it");
      const v1::RowPage& message = latest_.emplace_back(tables.at(name_));
      Page& page = pages_.emplace_back(Page{.step = first.step()});
      GP_ASSIGN_OR_RETURN(page.rows, wire::Decode(message.rows(), answer.payload));
      GP_ASSIGN_OR_RETURN(page.removed, answer.payload.Get(message.removed()));
      if (page.rows.ids.dtype() != DType::kInt64 || page.removed.dtype() != DType::kInt64)
        return absl::InternalError("the server's ids are not int64");
    }
    if (begins_pass) {
      began_ = {first.incarnation(), HashOfName(name_), std::vector<uint64_t>(shards_)};
      std::ranges::transform(latest_, began_.editions.begin(), &v1::RowPage::edition);
    }
    if (first.incarnation() == since_.value_or(began_).incarnation &&
        std::ranges::none_of(latest_, &v1::RowPage::is_too_old))
      return true;
    *this = Progress(name_, wanted_, std::nullopt, shards_);
    return false;
  }

  void BeginPass() {
    // A pass that was cut short is made again. Its pages are older, and so do no harm.
    if (!latest_.empty() && !is_in_a_pass()) since_ = began_;
    // But the rows of a full pass may be removed before the next one, which would not say so.
    if (!since_) pages_.clear();
    latest_.clear();
  }

  absl::StatusOr<TableResult> Finish();

 private:
  std::string name_;
  v1::RowsWanted wanted_;
  std::optional<Cursor> since_;  // Of this pass.
  size_t shards_;
  bool is_full_;
  Cursor began_;                     // When this pass did.
  std::vector<v1::RowPage> latest_;  // By shard. Empty before the pass's first page.
  std::vector<Page> pages_;
};

absl::StatusOr<TableResult> Progress::Finish() {
  const int64_t step = pages_.back().step;
  for (Page& page : pages_) {
    const auto idle = page.rows.state.find(kIdleName);
    if (idle == page.rows.state.end() || idle->second.dtype() != DType::kInt64) continue;
    for (int64_t& steps : idle->second.mutable_values<int64_t>()) steps += step - page.step;
  }
  std::vector<Record> rows = LastRecords(pages_);
  std::vector<int64_t> removed;
  std::erase_if(rows, [&](const Record& record) {
    if (record.row < 0 && !is_full_) removed.push_back(record.index);
    return record.row < 0;
  });
  Tensor ids = Tensor::Uninitialized(DType::kInt64, {std::ssize(rows)});
  std::ranges::transform(rows, ids.mutable_values<int64_t>().begin(), &Record::index);
  const auto values =
      GatherColumn(pages_, rows, [](const TableRows& page) { return &page.values; });
  if (!values) return absl::InternalError("the server's pages do not fit together");

  TableResult result = {{ids, *values, Tensor::Vector(removed), is_full_, began_.ToText(), step}};
  for (const auto& entry : pages_.back().rows.state) {
    const std::string& name = entry.first;
    const auto column_of = [&](const TableRows& page) {
      return page.state.contains(name) ? &page.state.at(name) : nullptr;
    };
    // A column is missing from some pages if the table's options changed during the read.
    const std::optional<Tensor> column =
        HasRowForEachId(name) ? GatherColumn(pages_, rows, column_of) : entry.second.Clone();
    if (column) result.state[name] = *column;
  }
  pages_.clear();
  return result;
}

using Progresses = std::map<std::string, Progress>;

absl::StatusOr<std::vector<Answer>> AskForPages(const Handle& handle, const v1::PullRequest& pull,
                                                const Progresses& tables, uint32_t scale,
                                                const CallOptions& options) {
  std::vector<Request> requests(handle.connection->num_shards());
  for (size_t shard = 0; shard < requests.size(); ++shard) {
    v1::PullRequest& own = *requests[shard].message.mutable_pull() = pull;
    own.set_page_scale(scale);
    for (const auto& [name, table] : tables)
      (*own.mutable_tables())[name] = table.NextRequest(shard);
  }
  return handle.CallAll(std::move(requests), options);
}

}  // namespace

absl::StatusOr<TablesRead> ReadTables(const Handle& handle, const v1::PullRequest& pull,
                                      const std::map<std::string, TableRequest>& tables,
                                      const CallOptions& options) {
  Progresses all;
  for (const auto& [name, request] : tables) {
    std::optional<Cursor> since;
    if (!request.cursor.empty()) {
      GP_ASSIGN_OR_RETURN(since, Cursor::Parse(request.cursor));
    }
    all.try_emplace(name, name, request.rows, since, handle.connection->num_shards());
  }
  const auto any = [&](bool (Progress::*is)() const) {
    return std::ranges::any_of(all, [&](const auto& entry) { return (entry.second.*is)(); });
  };
  v1::PullRequest bare;
  bare.set_name(handle.name);
  bare.set_only_named(true);

  TablesRead read;
  // Changes are mostly few, so larger pages let them come at once.
  uint32_t scale = any(&Progress::is_full) ? 0 : 1;
  bool is_first_pass = true;
  const absl::Duration timeout = options.timeout.value_or(handle.connection->options().timeout);
  absl::Time give_up = absl::InfiniteFuture();
  for (int pages = 0;;) {
    GP_ASSIGN_OR_RETURN(read.answers,
                        AskForPages(handle, pages++ == 0 ? pull : bare, all, scale, options));
    bool goes_on = true;
    for (auto& [name, table] : all) {
      GP_ASSIGN_OR_RETURN(const bool is_sound, table.Take(read.answers));
      goes_on &= is_sound;
    }
    if (goes_on && any(&Progress::is_in_a_pass)) continue;
    if (goes_on && pages == 1) break;
    // If it is the caller's cursor that was of no use, the read has yet to begin.
    scale = std::exchange(is_first_pass, false) && !goes_on ? 0 : scale + 1;
    // Pages of this scale are as large as the server has room for.
    constexpr uint32_t kLargestScale = 12;
    if (scale == kLargestScale) give_up = MonotonicNow() + timeout;
    if (MonotonicNow() >= give_up) {
      return Failure(absl::StatusCode::kDeadlineExceeded,
                     "model %s: timed out after %s: its tables change faster than they can be read "
                     "in the room that --max-memory leaves",
                     Quote(handle.name), FormatSeconds(timeout));
    }
    for (auto& [name, table] : all) table.BeginPass();
    pages = 0;
  }
  for (auto& [name, table] : all) {
    GP_ASSIGN_OR_RETURN(read.tables[name], table.Finish());
    if (!table.is_full()) read.tables[name].changes.since = tables.at(name).cursor;
  }
  return read;
}

}  // namespace gradpool::client
