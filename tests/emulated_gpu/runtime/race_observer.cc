#include "tidegate/tests/emulated_gpu/runtime/race_observer.h"

#include <cstdio>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/annotation.h"

namespace tidegate::emulated_gpu {
namespace {

using fake_cuda::Lane;
using fake_cuda::Mark;
using internal::check::VectorClock;
using What = Annotation::What;

const VectorClock& ClockOf(const Mark& mark) {
  return *static_cast<const VectorClock*>(mark.get());
}

Annotation Annotate(What what, uintptr_t address, size_t size, std::string_view label) {
  return {.what = what,
          .address = reinterpret_cast<const void*>(address),
          .size = Bytes(size),
          .label = label};
}

std::string Describe(const Race::Access& access) {
  const char* verb = access.what == What::kRead ? "reads" : "writes";
  return absl::StrFormat("%s %s %d bytes at %p on %s", access.label,
                         access.what == What::kRelease ? "releases" : verb, access.size.count(),
                         access.address, access.stream.value_or("the host"));
}

}  // namespace

void RaceObserver::Begin(Lane lane, std::string_view name) {
  actors_[lane] = order_.Add(std::string(name));
}

void RaceObserver::End(Lane lane) {
  order_.End(actors_.at(lane));
  actors_.erase(lane);
}

void RaceObserver::Submit(Lane lane, const fake_cuda::Footprint& footprint) {
  // A strided tensor is many accesses, and one report for the operator is enough.
  std::optional<Race> first;
  for (const fake_cuda::Access& access : footprint.accesses) {
    const What what = access.writes ? What::kWrite : What::kRead;
    std::optional<Race> race = shadow_.Apply(
        Annotate(what, access.address, access.size, footprint.label), actors_.at(lane));
    if (!first) first = std::move(race);
  }
  Report(first);
}

Mark RaceObserver::MarkEnd(Lane lane) {
  const auto actor = actors_.find(lane);
  if (actor == actors_.end()) return nullptr;
  return std::make_shared<const VectorClock>(order_.Capture(actor->second));
}

void RaceObserver::Follow(Lane lane, const Mark& mark) {
  if (mark != nullptr) order_.Follow(actors_.at(lane), ClockOf(mark));
}

void RaceObserver::Complete(const Mark& mark) {
  if (mark != nullptr) order_.Complete(ClockOf(mark));
}

void RaceObserver::Release(std::string_view call, uintptr_t address, size_t size) {
  const Annotation release = Annotate(What::kRelease, address, size, call);
  Report(shadow_.CheckComplete(release));
  shadow_.Forget(release);
}

void RaceObserver::Report(const std::optional<Race>& race) {
  if (!race) return;
  const bool on_host = race->kind == Race::Kind::kBeforeCompletion;
  races_.push_back(absl::StrFormat(
      "%s\n  earlier: %s\n  later:   %s\n  %s",
      on_host ? "the host did not wait for work on these bytes"
              : "nothing orders two uses of the same bytes",
      Describe(race->earlier), Describe(race->later),
      on_host ? "Synchronize before giving memory back."
              : "If both mean the same tensor, a wait_stream() or wait_event() is missing. If the "
                "memory was freed and reused in between, a record_stream() is."));
  std::fprintf(stderr, "emulated GPU: race: %s\n", races_.back().c_str());
}

}  // namespace tidegate::emulated_gpu
