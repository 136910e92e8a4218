#include "tidegate/offload/internal/timing/stall_timer.h"

#include <algorithm>
#include <utility>

#include "absl/status/statusor.h"

namespace tidegate::internal {
namespace {

// A long pass collects whenever this many more events are pending, so that they can be reused.
constexpr size_t kCollectEvery = 64;

}  // namespace

DeviceClock* StallTimer::Pass::FindClock(int device) {
  auto* const found = std::ranges::find(clocks, device, &DeviceClock::device);
  return found == clocks.end() ? nullptr : found;
}

void StallTimer::Pass::Apply(Purpose purpose, WaitState* wait, int device, absl::Duration time) {
  if (purpose == Purpose::kWaitBegins) {
    wait->begin = time;
    wait->device = device;
  } else if (purpose == Purpose::kWaitEnds && wait->begin && wait->device == device) {
    // The clocks differ, and the wait is lost, only if its stream stopped taking events meanwhile.
    waited += time - *wait->begin;
  }
}

void StallTimer::Pass::AddTo(Totals& totals) const {
  absl::Duration end = host_end;
  for (const DeviceClock& clock : clocks) end = std::max(end, clock.end());
  const absl::Duration time = end - (host_start ? *host_start : clocks.front().start());
  PassTimes& times = totals.first.passes == 0 ? totals.first : totals.steady;
  times.passes += std::min(1.0, static_cast<double>(leases) / static_cast<double>(steps));
  times.time += time;
  // Several streams can wait at once, so the sum of the waits can exceed the pass.
  times.waited += std::clamp(waited, absl::ZeroDuration(), time);
}

void StallTimer::StartTiming(const std::optional<Stream>& stream, size_t steps) {
  last_device_ = stream ? stream->device() : kHost;
  if (std::exchange(in_pass_, true)) {
    if (current_ != nullptr && current_->FindClock(last_device_) == nullptr)
      Read(stream, Purpose::kBound, nullptr);
    return;
  }
  ++pass_number_;
  if (BacklogIsFull()) Collect();
  if (BacklogIsFull()) return;
  Pass& pass = passes_.emplace_back();
  pass.steps = std::max<size_t>(steps, 1);
  pass.may_end_after = std::min(pass.steps, fewest_leases_);
  current_ = &pass;
  Read(stream, Purpose::kBound, nullptr);
}

void StallTimer::Read(const std::optional<Stream>& stream, Purpose purpose, const Wait& wait) {
  Pass& pass = *current_;
  const absl::Duration now = clock_.Now();
  std::optional<StreamTimer::Timestamp> timestamp = stream ? timer_.Record(*stream) : std::nullopt;
  if (!timestamp) {
    if (pass.clocks.empty() && !pass.host_start) pass.host_start = now;
    pass.host_end = now;
    pass.Apply(purpose, wait.get(), kHost, now);
    return;
  }
  const int device = timestamp->device();
  if (pass.FindClock(device) == nullptr) pass.clocks.emplace_back(device, now);
  ++pass.pending;
  pending_.push_back({&pass, *std::move(timestamp), now, purpose, wait});
  if (pending_.size() % kCollectEvery == 0) Collect();
  if (BacklogIsFull()) current_ = nullptr;
}

void StallTimer::Collect() const {
  for (; !pending_.empty(); pending_.pop_front()) {
    PendingReading& reading = pending_.front();
    const absl::StatusOr<bool> reached = timer_.IsReached(reading.timestamp);
    if (reached.ok() && !*reached) break;
    Pass& pass = *reading.pass;
    --pass.pending;
    // An event that cannot be read is skipped. A failed device reports itself through the leases.
    if (!reached.ok()) continue;
    const int device = reading.timestamp.device();
    const absl::StatusOr<absl::Duration> time =
        pass.FindClock(device)->Add(timer_, std::move(reading.timestamp), reading.recorded_at);
    if (time.ok()) pass.Apply(reading.purpose, reading.wait.get(), device, *time);
  }
  while (!passes_.empty() && &passes_.front() != current_ && passes_.front().pending == 0) {
    passes_.front().AddTo(totals_);
    passes_.pop_front();
  }
}

void StallTimer::EndPass() {
  if (!std::exchange(in_pass_, false)) return;
  if (current_ != nullptr && (fewest_leases_ == 0 || current_->leases < fewest_leases_))
    fewest_leases_ = current_->leases;
  current_ = nullptr;
  Collect();
}

void StallTimer::Restart() {
  in_pass_ = false;
  current_ = nullptr;
  fewest_leases_ = 0;
  pending_.clear();
  passes_.clear();
  totals_ = {};
}

StallTimer::Wait StallTimer::BeginWait(const std::optional<Stream>& stream) {
  if (current_ == nullptr) return nullptr;
  // The share of a pass that was spent waiting is only right if the pass's end is known exactly.
  current_->may_end_after = 0;
  Wait wait = std::make_shared<WaitState>();
  wait->pass_number = pass_number_;
  Read(stream, Purpose::kWaitBegins, wait);
  return wait;
}

void StallTimer::EndWait(const std::optional<Stream>& stream, const Wait& wait) {
  if (wait != nullptr && current_ != nullptr && wait->pass_number == pass_number_)
    Read(stream, Purpose::kWaitEnds, wait);
}

StallTimer::Totals StallTimer::totals() const {
  Collect();
  Totals totals = totals_;
  if (!passes_.empty() && passes_.front().pending == 0) passes_.front().AddTo(totals);
  return totals;
}

}  // namespace tidegate::internal
