// Divides one budget among several models. Like the planner, it is a pure function.
//
// Each active model first gets the room to overlap its loads with its compute. A resident byte
// saves a load in every pass, so the rest goes to the models that run most often, and is split in
// proportion to need among those that run about equally often.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_PLAN_SHARES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_PLAN_SHARES_H_

#include <limits>
#include <span>
#include <vector>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

// How much memory a model could use, according to its plan.
struct Demand {
  // The memory that its held units take.
  Bytes held;
  // The least budgets at which its loads overlap its compute, and at which nothing moves.
  Bytes overlap;
  Bytes resident;
  // How many passes all the models together run for each pass of this one. Lower means busier.
  double period = std::numeric_limits<double>::infinity();
  // A dormant model gets memory only for its held units.
  bool dormant = false;
};

struct Share {
  friend bool operator==(const Share&, const Share&) = default;

  Bytes bytes;
  // The models' streaming areas do not fit side by side, so they take turns in the same memory.
  bool overcommitted = false;
};

// REQUIRES: all sizes are whole granules.
std::vector<Share> DivideBudget(Bytes capacity, std::span<const Demand> demands, Bytes granule);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_PLAN_SHARES_H_
