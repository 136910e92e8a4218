// Puts a race into words.

#ifndef TIDEGATE_DEVICE_CHECK_INTERNAL_EXPLAIN_H_
#define TIDEGATE_DEVICE_CHECK_INTERNAL_EXPLAIN_H_

#include "tidegate/device/check/race.h"

namespace tidegate::internal::check {

// Fills in the remedy and the message from the other fields.
void Explain(Race& race);

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_EXPLAIN_H_
