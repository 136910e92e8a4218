// Puts what a snapshot says besides its blocks into the report of its replay.

#ifndef TIDEGATE_TOOLS_SNAPSHOT_DESCRIBE_H_
#define TIDEGATE_TOOLS_SNAPSHOT_DESCRIBE_H_

#include "tidegate/tools/report.h"
#include "tidegate/tools/snapshot/convert.h"

namespace tidegate::tools {

void DescribeSnapshot(const SnapshotFacts& facts, Report& report);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_SNAPSHOT_DESCRIBE_H_
