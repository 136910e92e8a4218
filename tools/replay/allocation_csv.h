// Reads allocations from a table of lifetimes or from RMM's log, and writes them as lifetimes.
//
// docs/cli.md describes both formats. Errors are kInvalidArgument, with the line and the cause.

#ifndef TIDEGATE_TOOLS_REPLAY_ALLOCATION_CSV_H_
#define TIDEGATE_TOOLS_REPLAY_ALLOCATION_CSV_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/tools/replay/allocation_list.h"

namespace tidegate::tools {

// `bytes` may be in any encoding that DecodeText() takes.
absl::StatusOr<AllocationList> FromCsv(std::string bytes);

// Refuses a file whose first bytes hold no header, so that the rest need not be read.
absl::Status CheckCsvHeader(std::string start);

// A table of lifetimes has no column for the stream of a free, so a free on another stream is
// written as a use on that stream.
std::string ToCsv(const AllocationList& list);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_ALLOCATION_CSV_H_
