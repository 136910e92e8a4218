#include "tidegate/tools/trace.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/quote.h"
#include "tidegate/tools/csv.h"
#include "tidegate/tools/trace_table.h"

namespace tidegate::tools {
namespace {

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
  absl::StatusOr<uint16_t> StreamNumber(std::string_view label) {
    const absl::StatusOr<int64_t> number =
        label.empty() || label == "(nil)" ? 0 : ParseInteger(label, table_.delimiter());
    const auto [entry, added] =
        streams_.emplace(number.ok() ? absl::StrCat(*number) : std::string(label), streams_.size());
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
    const std::string id = absl::AsciiStrToLower(table_.Text(Column::kId));
    if (!absl::StrContains(id, "total") && !id.starts_with("sum")) return false;
    const absl::StatusOr<int64_t> size = table_.Integer(Column::kSize);
    return trace_.blocks.size() > 1 && size.ok() && Bytes(*size) == sum_of_sizes_;
  }

  absl::Status ReadLifetime() {
    if (IsRowOfTotals()) return absl::OkStatus();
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

    // In a file of semicolons, "1,0" is a spreadsheet's way to write stream 1.
    const std::string_view separators = table_.delimiter() == ',' ? " ;|," : " ;|";
    std::vector<uint16_t>& used_on = trace_.blocks.back().used_on;
    for (const std::string_view label : absl::StrSplit(
             table_.Text(Column::kUsedOn), absl::ByAnyChar(separators), absl::SkipEmpty())) {
      TG_ASSIGN_OR_RETURN(const uint16_t stream, StreamNumber(label));
      if (stream != allocation.stream && std::ranges::count(used_on, stream) == 0) {
        used_on.push_back(stream);
      }
    }
    const bool instant = lower == upper;
    timed_.push_back({lower, instant ? Phase::kInstants : Phase::kAllocations, allocation});
    timed_.push_back({upper, instant ? Phase::kInstants : Phase::kFrees, FreeOf(allocation)});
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
  // For RMM's log: the allocation behind each live pointer.
  absl::flat_hash_map<uint64_t, Operation> live_;
};

absl::Status SystemError() {
  const int error = errno;
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
          std::generic_category().message(error)};
}

absl::StatusOr<std::string> ReadAll(const std::string& path) {
  // Opening without blocking makes a pipe with no writer an empty file, not a hang.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (descriptor < 0) return SystemError();
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || fcntl(descriptor, F_SETFL, 0) != 0) return SystemError();
  if (!S_ISREG(status.st_mode) && !S_ISFIFO(status.st_mode)) {
    return Invalid(S_ISDIR(status.st_mode) ? "a folder" : "a device",
                   ", where a CSV file is needed");
  }
  std::string bytes;
  std::array<char, 65'536> buffer{};
  while (std::max(Bytes(status.st_size), Bytes(bytes.size())) <= Trace::kMaxFileSize) {
    const ssize_t count = read(descriptor, buffer.data(), buffer.size());
    if (count == 0) return bytes;
    if (count > 0) bytes.append(buffer.data(), count);
    if (count < 0 && errno != EINTR) return SystemError();
  }
  return Invalid("the trace is larger than the limit of ", Trace::kMaxFileSize);
}

}  // namespace

absl::StatusOr<Trace> ParseTrace(std::string bytes) {
  TG_ASSIGN_OR_RETURN(const std::string text, DecodeText(std::move(bytes)));
  TG_ASSIGN_OR_RETURN(TraceTable table, TraceTable::Open(text));
  return TraceBuilder(std::move(table)).Build();
}

absl::StatusOr<Trace> ReadTrace(const std::string& path) {
  absl::StatusOr<std::string> bytes = ReadAll(path);
  if (!bytes.ok()) return WithContext(bytes.status(), path);
  absl::StatusOr<Trace> trace = ParseTrace(*std::move(bytes));
  if (!trace.ok()) return WithContext(trace.status(), path);
  return trace;
}

}  // namespace tidegate::tools
