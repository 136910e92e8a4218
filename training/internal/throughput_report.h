// The report.json of one throughput run, whose fields docs/throughput.md lists. Thread-compatible.

#ifndef TIDEGATE_TRAINING_INTERNAL_THROUGHPUT_REPORT_H_
#define TIDEGATE_TRAINING_INTERNAL_THROUGHPUT_REPORT_H_

#include <optional>
#include <span>

#include "absl/status/status.h"
#include "tidegate/training/throughput.h"

namespace tidegate::internal {

// Makes the folder if need be. Of several runs that ask for one folder, at most one gets it.
absl::Status BeginThroughputReport(const ThroughputOptions& options);

// Replaces the report atomically. `outcome` is unset while the run goes on.
absl::Status RewriteThroughputReport(const ThroughputOptions& options,
                                     std::span<const ThroughputResult> results,
                                     const std::optional<absl::Status>& outcome);

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_THROUGHPUT_REPORT_H_
