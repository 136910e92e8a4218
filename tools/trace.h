// An allocation trace, read into a form that can be replayed with no look-ups.
//
// docs/cli.md describes the formats. Reading takes memory in proportion to the file, and
// keeps no state. Bad input is kInvalidArgument or kNotFound, with the place and the cause.

#ifndef TIDEGATE_TOOLS_TRACE_H_
#define TIDEGATE_TOOLS_TRACE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/tools/snapshot/convert.h"

namespace tidegate::tools {

struct Trace {
  static constexpr Bytes kMaxFileSize = 1_GiB;
  static constexpr size_t kMaxBlocks = 20'000'000;
  static constexpr size_t kMaxStreams = 256;
  // For one block, and for all that are live at once.
  static constexpr Bytes kMaxLive = 1024 * 1024_GiB;

  struct Operation {
    enum class Kind : uint8_t { kAllocate, kFree };

    Kind kind = Kind::kAllocate;
    // Below `streams`. A block may be freed on another stream than it was allocated on.
    uint16_t stream = 0;
    // An index into `blocks`.
    uint32_t block = 0;
    // May be zero.
    Bytes size;
  };

  struct Block {
    // The line of the file that allocates it. For a snapshot, its line in TraceAsCsv().
    size_t line = 0;
    // The streams that use it besides the one that allocates it.
    std::vector<uint16_t> used_on;
  };

  // Each block is allocated once and freed once, so a trace can be replayed again and again.
  std::vector<Operation> operations;
  std::vector<Block> blocks;
  size_t streams = 0;
  Bytes peak_live;
  // RMM's "allocate failure" rows and a snapshot's "oom" entries, which are not replayed.
  size_t failed_allocations = 0;
  // The line of a spreadsheet's row of totals, which is not a block. 0 if there is none.
  size_t totals_line = 0;
  // Set if it was converted from a memory snapshot.
  std::optional<SnapshotFacts> snapshot;
};

// `device` chooses among those of a snapshot.
absl::StatusOr<Trace> ParseTrace(std::string bytes, std::optional<int> device = std::nullopt);

// `path` may be a pipe. Errors begin with it.
absl::StatusOr<Trace> ReadTrace(const std::string& path, std::optional<int> device = std::nullopt);

// As a table of lifetimes. That has no stream for a free, so another stream's free becomes a use.
std::string TraceAsCsv(const Trace& trace);

// Writes that whole or not at all, and never over `source`, from which it was read. Errors begin
// with `path`.
absl::Status SaveTrace(const Trace& trace, const std::string& path, const std::string& source);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRACE_H_
