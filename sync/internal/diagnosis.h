// Explains why a wait did not end.

#ifndef TIDEGATE_SYNC_INTERNAL_DIAGNOSIS_H_
#define TIDEGATE_SYNC_INTERNAL_DIAGNOSIS_H_

#include <string>

#include "tidegate/sync/internal/timeline_table.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

// Follows the waits behind `point` to the stream that holds it up, and says what else waits there.
// REQUIRES: `point` was issued.
std::string DescribeStall(const TimelineTable& table, Point point);

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_DIAGNOSIS_H_
