#include "tidegate/tools/trace.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/csv.h"
#include "tidegate/tools/snapshot/pickle.h"
#include "tidegate/tools/trace_table.h"

namespace tidegate::tools {
namespace {

using internal::Quote;
using Column = TraceTable::Column;
using Operation = Trace::Operation;
using Kind = Operation::Kind;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status AtLine(size_t line, const absl::Status& status) {
  return status.ok() ? status : WithContext(status, absl::StrCat("line ", line));
}

Operation FreeOf(Operation allocation) {
  allocation.kind = Kind::kFree;
  return allocation;
}

class TraceBuilder {
 public:
  explicit TraceBuilder(TraceTable table) : table_(std::move(table)) {}

  absl::StatusOr<Trace> Build() && {
    while (true) {
      const absl::StatusOr<bool> more = table_.Next();
      TG_RETURN_IF_ERROR(AtLine(table_.line(), more.status()));
      if (!*more) break;
      TG_RETURN_IF_ERROR(
          AtLine(table_.line(), table_.is_rmm_log() ? ReadRmmRow() : ReadLifetime()));
    }
    allocating_streams_ = streams_.size();
    for (const auto& [allocation, labels] : uses_) {
      TG_RETURN_IF_ERROR(AtLine(trace_.blocks[allocation.block].line, AddUses(allocation, labels)));
    }
    OrderLifetimes();
    FreeLeftovers();
    TG_RETURN_IF_ERROR(FindPeak());
    trace_.streams = streams_.size();
    return std::move(trace_);
  }

 private:
  // Within a tick: frees, then blocks that end as they begin, then allocations.
  enum class Phase : uint8_t { kFrees, kInstants, kAllocations };
  struct Timed {
    int64_t tick;
    Phase phase;
    Operation operation;
  };

  // A stream is any label. Numbers are compared by value, and no label means stream 0.
  std::string StreamKey(std::string_view label) const {
    const absl::StatusOr<int64_t> number =
        label.empty() || label == "(nil)" ? 0 : ParseInteger(label, table_.delimiter());
    return number.ok() ? absl::StrCat(*number) : std::string(label);
  }

  absl::StatusOr<uint16_t> StreamNumber(std::string_view label) {
    const auto [entry, added] = streams_.emplace(StreamKey(label), streams_.size());
    if (streams_.size() > Trace::kMaxStreams) {
      return Invalid("stream ", Quote(label), " is past the limit of ", Trace::kMaxStreams,
                     " streams");
    }
    return entry->second;
  }

  absl::StatusOr<Bytes> RowSize() const {
    TG_ASSIGN_OR_RETURN(const int64_t size, table_.Integer(Column::kSize));
    if (size < 0) return Invalid("size ", size, " is negative");
    if (Bytes(size) > Trace::kMaxLive) {
      return Invalid("size ", size, " is above the limit of ", Trace::kMaxLive);
    }
    return Bytes(size);
  }

  absl::StatusOr<Operation> NewBlock() {
    if (trace_.blocks.size() == Trace::kMaxBlocks) {
      return Invalid("more than the limit of ", Trace::kMaxBlocks, " allocations");
    }
    Operation allocation{.block = static_cast<uint32_t>(trace_.blocks.size())};
    TG_ASSIGN_OR_RETURN(allocation.size, RowSize());
    TG_ASSIGN_OR_RETURN(allocation.stream, StreamNumber(table_.Text(Column::kStream)));
    trace_.blocks.push_back({.line = table_.line()});
    return allocation;
  }

  // A spreadsheet's row of totals would otherwise pass for one more block.
  bool IsRowOfTotals() const {
    const absl::StatusOr<int64_t> size = table_.Integer(Column::kSize);
    if (trace_.blocks.empty() || !size.ok() || *size < 0 || Bytes(*size) != sum_of_sizes_)
      return false;
    const std::string id = absl::AsciiStrToLower(table_.Text(Column::kId));
    for (const std::string_view word : absl::StrSplit(id, absl::ByAnyChar(" :()"))) {
      if (word == "total" || word == "totals" || word == "sum") return table_.AtLastRow();
    }
    return false;
  }

  absl::Status ReadLifetime() {
    if (IsRowOfTotals()) {
      trace_.totals_line = table_.line();
      return absl::OkStatus();
    }
    TG_ASSIGN_OR_RETURN(const int64_t lower, table_.Integer(Column::kLower));
    TG_ASSIGN_OR_RETURN(const int64_t upper, table_.Integer(Column::kUpper));
    if (upper < lower) return Invalid("upper (", upper, ") is before lower (", lower, ")");
    const std::string_view id = table_.Text(Column::kId);
    if (id.empty()) return Invalid("id is missing");
    if (const auto [first, added] = id_lines_.emplace(id, table_.line()); !added) {
      return Invalid("id ", Quote(id), " was already used on line ", first->second);
    }
    TG_ASSIGN_OR_RETURN(const Operation allocation, NewBlock());
    sum_of_sizes_ += allocation.size;

    if (const std::string_view labels = table_.Text(Column::kUsedOn); !labels.empty()) {
      uses_.emplace_back(allocation, labels);
    }
    const bool instant = lower == upper;
    timed_.push_back({lower, instant ? Phase::kInstants : Phase::kAllocations, allocation});
    timed_.push_back({upper, instant ? Phase::kInstants : Phase::kFrees, FreeOf(allocation)});
    return absl::OkStatus();
  }

  bool Allocates(std::string_view label) const {
    const auto stream = streams_.find(StreamKey(label));
    return stream != streams_.end() && stream->second < allocating_streams_;
  }

  // A space may divide labels or be part of one. Only the whole stream column can tell which.
  std::vector<std::string_view> SplitLabels(std::string_view cell) const {
    if (Allocates(cell)) return {cell};
    const auto allocates = [this](std::string_view word) { return Allocates(word); };
    const auto is_number = [this](std::string_view word) {
      return ParseInteger(word, table_.delimiter()).ok();
    };
    // In a file of semicolons, "1,0" is a spreadsheet's way to write stream 1.
    const absl::ByAnyChar separators(table_.delimiter() == ',' ? ";|," : ";|");
    std::vector<std::string_view> labels;
    for (std::string_view part : absl::StrSplit(cell, separators, absl::SkipWhitespace())) {
      part = absl::StripAsciiWhitespace(part);
      const std::vector<std::string_view> words = absl::StrSplit(part, ' ', absl::SkipEmpty());
      if (!Allocates(part) &&
          (std::ranges::all_of(words, is_number) || std::ranges::any_of(words, allocates))) {
        labels.insert(labels.end(), words.begin(), words.end());
      } else {
        labels.push_back(part);
      }
    }
    return labels;
  }

  absl::Status AddUses(const Operation& allocation, std::string_view labels) {
    std::vector<uint16_t>& used_on = trace_.blocks[allocation.block].used_on;
    for (const std::string_view label : SplitLabels(labels)) {
      TG_ASSIGN_OR_RETURN(const uint16_t stream, StreamNumber(label));
      if (stream != allocation.stream && std::ranges::count(used_on, stream) == 0) {
        used_on.push_back(stream);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadRmmRow() {
    const std::string action = absl::AsciiStrToLower(table_.Text(Column::kAction));
    if (action == "allocate failure") {
      ++trace_.failed_allocations;
      return absl::OkStatus();
    }
    if (action != "allocate" && action != "free") {
      return Invalid("action ", Quote(table_.Text(Column::kAction)),
                     " is not allocate, free or allocate failure");
    }
    const std::string_view text = table_.Text(Column::kPointer);
    uint64_t pointer = 0;
    if (text != "(nil)" && !absl::SimpleHexAtoi(text, &pointer)) {
      return Invalid("pointer ", Quote(text), " is not a hexadecimal address");
    }
    return action == "free" ? RmmFree(pointer) : RmmAllocate(pointer);
  }

  absl::Status RmmAllocate(uint64_t pointer) {
    TG_ASSIGN_OR_RETURN(const Operation allocation, NewBlock());
    trace_.operations.push_back(allocation);
    // Empty blocks all have the null pointer, so their frees cannot be told apart.
    if (pointer == 0 && allocation.size == 0_B) {
      trace_.operations.push_back(FreeOf(allocation));
    } else if (const auto [earlier, added] = live_.emplace(pointer, allocation); !added) {
      return Invalid("pointer 0x", absl::Hex(pointer),
                     " is allocated again, but is live since line ",
                     trace_.blocks[earlier->second.block].line);
    }
    return absl::OkStatus();
  }

  absl::Status RmmFree(uint64_t pointer) {
    TG_ASSIGN_OR_RETURN(const Bytes size, RowSize());
    const auto allocation = live_.extract(pointer);
    if (!allocation) {
      if (pointer == 0) return absl::OkStatus();
      return Invalid("pointer 0x", absl::Hex(pointer),
                     " is freed but is not live. The log must begin before its allocation.");
    }
    Operation free = FreeOf(allocation.mapped());
    if (size != free.size) {
      return Invalid("pointer 0x", absl::Hex(pointer), " is freed with size ", size.count(),
                     ", but line ", trace_.blocks[free.block].line, " allocated ",
                     free.size.count());
    }
    TG_ASSIGN_OR_RETURN(free.stream, StreamNumber(table_.Text(Column::kStream)));
    trace_.operations.push_back(free);
    return absl::OkStatus();
  }

  void OrderLifetimes() {
    std::ranges::stable_sort(timed_, {}, [](const Timed& t) { return std::pair(t.tick, t.phase); });
    for (const Timed& timed : timed_) trace_.operations.push_back(timed.operation);
  }

  void FreeLeftovers() {
    std::vector<Operation> frees;
    frees.reserve(live_.size());
    for (const auto& [pointer, allocation] : live_) frees.push_back(FreeOf(allocation));
    std::ranges::sort(frees, {}, &Operation::block);
    trace_.operations.insert(trace_.operations.end(), frees.begin(), frees.end());
  }

  absl::Status FindPeak() {
    Bytes live;
    for (const Operation& operation : trace_.operations) {
      live = operation.kind == Kind::kFree ? live - operation.size : live + operation.size;
      if (live > Trace::kMaxLive) {
        return AtLine(trace_.blocks[operation.block].line,
                      Invalid("the live blocks pass the limit of ", Trace::kMaxLive));
      }
      trace_.peak_live = std::max(trace_.peak_live, live);
    }
    return absl::OkStatus();
  }

  TraceTable table_;
  Trace trace_;
  absl::flat_hash_map<std::string, uint16_t> streams_;
  // For a table of lifetimes.
  absl::flat_hash_map<std::string, size_t> id_lines_;
  std::vector<Timed> timed_;
  Bytes sum_of_sizes_;
  // The used_on cells. Streams that only they name are numbered after those that allocate.
  std::vector<std::pair<Operation, std::string>> uses_;
  size_t allocating_streams_ = 0;
  // For RMM's log: the allocation behind each live pointer.
  absl::flat_hash_map<uint64_t, Operation> live_;
};

absl::StatusOr<Trace> ParseTable(std::string bytes) {
  TG_ASSIGN_OR_RETURN(const std::string text, DecodeText(std::move(bytes)));
  TG_ASSIGN_OR_RETURN(TraceTable table, TraceTable::Open(text));
  return TraceBuilder(std::move(table)).Build();
}

}  // namespace

absl::StatusOr<Trace> ParseTrace(std::string bytes, std::optional<int> device) {
  if (!Pickle::Begins(bytes)) {
    if (device) return Invalid("only a memory snapshot has devices to choose from");
    return ParseTable(std::move(bytes));
  }
  TG_ASSIGN_OR_RETURN(ConvertedSnapshot converted, ConvertSnapshot(bytes, device));
  absl::StatusOr<Trace> trace = ParseTable(std::move(converted.csv));
  if (!trace.ok()) return WithContext(trace.status(), "the snapshot, as a table of lifetimes");
  trace->failed_allocations = converted.facts.failed_allocations;
  trace->snapshot = std::move(converted.facts);
  return trace;
}

std::string TraceAsCsv(const Trace& trace) {
  // An operation's position is its tick.
  std::vector<std::pair<size_t, size_t>> lifetimes(trace.blocks.size());
  for (size_t tick = 0; tick < trace.operations.size(); ++tick) {
    auto& [lower, upper] = lifetimes[trace.operations[tick].block];
    (trace.operations[tick].kind == Kind::kAllocate ? lower : upper) = tick;
  }
  std::string csv = "id,lower,upper,size,stream,used_on\n";
  for (size_t id = 0; id < lifetimes.size(); ++id) {
    const auto [lower, upper] = lifetimes[id];
    const Operation& allocation = trace.operations[lower];
    std::vector<uint16_t> used_on = trace.blocks[id].used_on;
    if (const uint16_t freed_on = trace.operations[upper].stream; freed_on != allocation.stream) {
      used_on.push_back(freed_on);
    }
    absl::StrAppend(&csv, id, ",", lower, ",", upper, ",", allocation.size.count(), ",",
                    allocation.stream, ",", absl::StrJoin(used_on, ";"), "\n");
  }
  return csv;
}

}  // namespace tidegate::tools
