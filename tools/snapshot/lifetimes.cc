#include "tidegate/tools/snapshot/lifetimes.h"

#include "absl/strings/str_cat.h"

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

std::string Lifetimes::ToCsv() const {
  std::string csv = "id,lower,upper,size,stream\n";
  // PyTorch names a stream by its address.
  absl::flat_hash_map<uint64_t, size_t> streams;
  for (size_t id = 0; id < rows_.size(); ++id) {
    const Row& row = rows_[id];
    const size_t stream = streams.emplace(row.stream, streams.size()).first->second;
    absl::StrAppend(&csv, id, ",", row.lower, ",", row.upper.value_or(tick_ + 1), ",", row.size,
                    ",", stream, "\n");
  }
  return csv;
}

}  // namespace tidegate::tools
