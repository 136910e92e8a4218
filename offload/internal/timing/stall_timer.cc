#include "tidegate/offload/internal/timing/stall_timer.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/clock.h"

namespace tidegate::internal {

template <typename Use>
void StallTimer::ReadClock(const std::optional<Stream>& stream, const Use& use) {
  if (current_ == nullptr) return;
  const auto read = [clock = &*sync_.options().clock, use](Record& record, size_t due) {
    const absl::Duration now = clock->Now();
    const std::scoped_lock lock(record.mu);
    record.readings_due -= due;
    record.end = std::max(record.end, now);
    use(record, now);
  };
  // A graph would take the reading again at every launch.
  if (!stream || sync_.IsCapturing(*stream) || !sync_.Check(*stream).ok()) {
    read(*current_, 0);
    return;
  }
  {
    const std::scoped_lock lock(current_->mu);
    ++current_->readings_due;
  }
  const absl::Status queued =
      sync_.backend().RunOnHost(stream->handle(), [read, record = current_] { read(*record, 1); });
  if (!queued.ok()) read(*current_, 1);
}

void StallTimer::NoteLease(const std::optional<Stream>& stream, size_t steps) {
  // A prime, so that the sample is not in step with gradient accumulation.
  constexpr size_t kEvery = 17;
  if (resting_) return;
  if (current_ == nullptr) {
    ++passes_;
    resting_ = passes_ > kEvery && passes_ % kEvery != 0 && stream;
    if (resting_) return;
    current_ = records_.emplace_back(std::make_shared<Record>());
    current_->steps = std::max<size_t>(steps, 1);
    ReadClock(stream, [](Record& record, absl::Duration now) { record.begin = now; });
  }
  ++current_->leases;
}

void StallTimer::Extend(const std::optional<Stream>& stream) {
  ReadClock(stream, [](Record& /*record*/, absl::Duration /*now*/) {});
}

void StallTimer::EndPass() {
  current_ = nullptr;
  resting_ = false;
  while (!records_.empty() && AddTo(totals_, *records_.front())) records_.pop_front();
}

void StallTimer::Restart() {
  current_ = nullptr;
  resting_ = false;
  records_.clear();
  totals_ = {};
  passes_ = 0;
}

StallTimer::Wait StallTimer::BeginWait(const std::optional<Stream>& stream) {
  Wait wait = std::make_shared<Wait::element_type>();
  ReadClock(stream, [wait](Record& /*record*/, absl::Duration now) { *wait = now; });
  return wait;
}

void StallTimer::EndWait(const std::optional<Stream>& stream, Wait wait) {
  ReadClock(stream, [wait = std::move(wait)](Record& record, absl::Duration now) {
    record.waited += now - wait->value_or(now);
  });
}

bool StallTimer::AddTo(Totals& totals, Record& record) {
  const std::scoped_lock lock(record.mu);
  if (record.readings_due > 0) return false;
  PassTimes& times = totals.first.passes == 0 ? totals.first : totals.steady;
  const absl::Duration time = record.end - record.begin;
  times.passes +=
      std::min(1.0, static_cast<double>(record.leases) / static_cast<double>(record.steps));
  times.time += time;
  // Several streams can wait at once.
  times.waited += std::clamp(record.waited, absl::ZeroDuration(), time);
  return true;
}

StallTimer::Totals StallTimer::totals() const {
  Totals totals = totals_;
  for (const std::shared_ptr<Record>& record : records_) {
    if (!AddTo(totals, *record)) break;
  }
  return totals;
}

}  // namespace tidegate::internal
