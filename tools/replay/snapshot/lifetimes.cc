#include "tidegate/tools/replay/snapshot/lifetimes.h"

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {

void Lifetimes::Allocate(const Block& block) {
  ++tick_;
  ++allocations_;
  // The address is used again, so whatever had it is gone, though the history does not say so.
  if (const auto latest = latest_.find(block.address); latest != latest_.end()) {
    Row& row = rows_[latest->second];
    row.upper = row.upper.value_or(tick_);
  }
  Add(block, tick_);
}

void Lifetimes::RequestFree(const Block& block) { Live(block); }

void Lifetimes::CompleteFree(const Block& block) { Live(block).upper = ++tick_; }

Lifetimes::Row& Lifetimes::Live(const Block& block) {
  const auto latest = latest_.find(block.address);
  if (latest == latest_.end()) return Add(block, 0);
  Row& row = rows_[latest->second];
  return row.upper ? Add(block, *row.upper) : row;
}

Lifetimes::Row& Lifetimes::Add(const Block& block, uint64_t lower) {
  latest_[block.address] = rows_.size();
  return rows_.emplace_back(Row{.size = block.size, .stream = block.stream, .lower = lower});
}

absl::Status Lifetimes::AddTo(AllocationListBuilder& builder) const {
  // In ToCsv(), the header is line 1.
  size_t line = 2;
  for (const Row& row : rows_) {
    // PyTorch names a stream by its address.
    TG_ASSIGN_OR_RETURN(const AllocationList::Operation allocation,
                        builder.AddBlock(Bytes(row.size), absl::StrCat(row.stream), line++));
    builder.AddLifetime(allocation, static_cast<int64_t>(row.lower),
                        static_cast<int64_t>(row.upper.value_or(tick_ + 1)));
  }
  return absl::OkStatus();
}

}  // namespace tidegate::tools
