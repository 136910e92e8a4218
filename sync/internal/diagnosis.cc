#include "tidegate/sync/internal/diagnosis.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tidegate::internal {
namespace {

// Finds the stream that `waiting` is stuck behind, directly or not. Each step leads to an event
// that was recorded earlier, so the recursion ends.
Timeline& FindRoot(const TimelineTable& table, Timeline& waiting) {
  const Snapshot dependencies = waiting.OldestDependencies();
  const auto* const blocker =
      std::ranges::find_if(dependencies, [&](Point point) { return !table.IsComplete(point); });
  if (blocker == dependencies.end()) return waiting;
  Timeline& next = *table.Find(blocker->stream());
  next.TryRefresh(blocker->epoch());
  return table.IsComplete(*blocker) ? FindRoot(table, waiting) : FindRoot(table, next);
}

}  // namespace

std::string DescribeStall(const TimelineTable& table, Point point) {
  Timeline& waiting = *table.Find(point.stream());
  Timeline& root = FindRoot(table, waiting);
  const Epoch completed = root.completed();

  std::string text = absl::StrCat(waiting.Describe(), " has not reached point ", point.epoch(),
                                  ": ", &root == &waiting ? "it" : root.Describe(),
                                  " is stuck at point ", static_cast<uint64_t>(completed) + 1);
  std::vector<std::string> held_up;
  table.ForEach([&](const Timeline& other) {
    if (other.frontier.Get(root.id()) > completed) held_up.push_back(other.Describe());
  });
  constexpr size_t kMostNamed = 8;
  if (const size_t count = held_up.size(); count > kMostNamed) {
    held_up.resize(kMostNamed);
    held_up.push_back(absl::StrCat(count - kMostNamed, " more streams"));
  }
  if (const size_t waiters = root.waiters().size(); waiters > 0) {
    held_up.push_back(
        absl::StrCat(waiters, waiters == 1 ? " release or callback" : " releases or callbacks"));
  }
  if (!held_up.empty()) absl::StrAppend(&text, ". Waiting on it: ", absl::StrJoin(held_up, ", "));
  return text;
}

}  // namespace tidegate::internal
