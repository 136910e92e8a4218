#include "tidegate/tools/replay/allocation_list_builder.h"

#include <algorithm>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {

absl::StatusOr<uint16_t> AllocationListBuilder::StreamNumber(std::string_view name) {
  if (const std::optional<uint16_t> number = FindStream(name)) return *number;
  if (list_.streams == AllocationList::kMaxStreams) {
    return absl::InvalidArgumentError(absl::StrCat("stream ", internal::Quote(name),
                                                   " is past the limit of ",
                                                   AllocationList::kMaxStreams, " streams"));
  }
  return streams_.emplace(name, list_.streams++).first->second;
}

std::optional<uint16_t> AllocationListBuilder::FindStream(std::string_view name) const {
  const auto stream = streams_.find(name);
  if (stream == streams_.end()) return std::nullopt;
  return stream->second;
}

absl::StatusOr<AllocationList::Operation> AllocationListBuilder::AddBlock(Bytes size,
                                                                          std::string_view stream,
                                                                          size_t line) {
  if (list_.blocks.size() == AllocationList::kMaxBlocks) {
    return absl::InvalidArgumentError(
        absl::StrCat("more than the limit of ", AllocationList::kMaxBlocks, " allocations"));
  }
  if (size > AllocationList::kMaxLive) {
    return absl::InvalidArgumentError(
        absl::StrCat("size ", size.count(), " is above the limit of ", AllocationList::kMaxLive));
  }
  Operation allocation{.block = static_cast<uint32_t>(list_.blocks.size()), .size = size};
  TG_ASSIGN_OR_RETURN(allocation.stream, StreamNumber(stream));
  list_.blocks.push_back({.line = line});
  return allocation;
}

void AllocationListBuilder::AddLifetime(const Operation& allocation, int64_t lower, int64_t upper) {
  const bool instant = lower == upper;
  timed_.push_back({lower, instant ? Phase::kInstants : Phase::kAllocations, allocation});
  timed_.push_back({upper, instant ? Phase::kInstants : Phase::kFrees, FreeOf(allocation)});
}

absl::StatusOr<AllocationList> AllocationListBuilder::Build() && {
  std::ranges::stable_sort(timed_, {}, [](const Timed& t) { return std::pair(t.tick, t.phase); });
  for (const Timed& timed : timed_) Append(timed.operation);

  Bytes live;
  for (const Operation& operation : list_.operations) {
    live = operation.kind == Operation::Kind::kFree ? live - operation.size : live + operation.size;
    if (live > AllocationList::kMaxLive) {
      const std::string place =
          list_.snapshot ? "" : absl::StrCat("line ", list_.blocks[operation.block].line, ": ");
      return absl::InvalidArgumentError(
          absl::StrCat(place, "the live blocks pass the limit of ", AllocationList::kMaxLive));
    }
    list_.peak_live = std::max(list_.peak_live, live);
  }
  return std::move(list_);
}

}  // namespace tidegate::tools
