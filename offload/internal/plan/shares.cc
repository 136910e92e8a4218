#include "tidegate/offload/internal/plan/shares.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace tidegate::internal {
namespace {

// Models whose periods differ by at most this factor count as equally busy.
constexpr double kSimilarPeriods = 2.5;

Bytes Scale(Bytes size, Bytes numerator, Bytes denominator) {
  return Bytes(static_cast<uint64_t>(static_cast<__uint128_t>(size.count()) * numerator.count() /
                                     denominator.count()));
}

}  // namespace

std::vector<Share> DivideBudget(Bytes capacity, std::span<const Demand> demands, Bytes granule) {
  std::vector<Share> shares;
  std::vector<size_t> active;
  Bytes held;
  Bytes floors;
  for (const Demand& demand : demands) {
    if (!demand.dormant) active.push_back(shares.size());
    floors += shares.emplace_back(Share{demand.dormant ? demand.held : demand.overlap}).bytes;
    held += demand.held;
  }
  // The models cannot all overlap their loads at once, so each plans for what the others do not
  // hold.
  if (floors > capacity) {
    for (const size_t model : active) {
      const Demand& demand = demands[model];
      shares[model] = {std::min(demand.overlap, Excess(capacity, held - demand.held)),
                       active.size() > 1};
    }
    return shares;
  }

  std::ranges::stable_sort(active, {}, [&](size_t model) { return demands[model].period; });
  const auto need = [&](size_t model) { return demands[model].resident - demands[model].overlap; };
  Bytes rest = capacity - floors;
  for (auto first = active.begin(); first != active.end();) {
    const auto last = std::find_if(first, active.end(), [&](size_t model) {
      return demands[model].period > kSimilarPeriods * demands[*first].period;
    });
    Bytes needed;
    for (const size_t model : std::span(first, last)) needed += need(model);
    for (const size_t model : std::span(first, last)) {
      const Bytes extra =
          needed <= rest ? need(model) : RoundDown(Scale(rest, need(model), needed), granule);
      shares[model].bytes += extra;
      rest -= extra;
      needed -= need(model);
    }
    first = last;
  }
  // Memory that no model needs is added to every active model's share, for units outside its order.
  for (const size_t model : active) shares[model].bytes += rest;
  return shares;
}

}  // namespace tidegate::internal
