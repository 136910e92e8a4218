// The steps on streams, points and raw pool memory, and the work that reads and writes.

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/device/check/checker.h"
#include "tidegate/tests/stress/random/interpreter.h"

namespace tidegate::test {
namespace {

struct SetParameters {
  std::byte* data;
  size_t size;
  std::byte value;
};

constexpr Kernel kSet = {.name = "set", .host = [](const void* parameters) {
                           const auto& [data, size, value] =
                               *static_cast<const SetParameters*>(parameters);
                           std::fill_n(data, size, value);
                         }};

}  // namespace

std::byte Interpreter::NewValue() {
  // Never kUnknown, and never the poison.
  last_value_ = last_value_ % 200 + 1;
  return std::byte{last_value_};
}

void Interpreter::Compare(const std::byte* data, const Contents& model) {
  for (auto run = model.begin(); run != model.end();) {
    const auto end = std::find(run, model.end(), kUnknown);
    const size_t offset = run - model.begin();
    outcome_.bytes_compared += end - run;
    if (std::memcmp(data + offset, model.data() + offset, end - run) != 0) {
      const auto [expected, found] = std::mismatch(run, end, data + offset);
      Violate(absl::StrCat("byte ", found - data, " of ", model.size(), " is ",
                           std::to_integer<int>(*found), ", not ",
                           std::to_integer<int>(*expected)));
    }
    run = std::find_if(end, model.end(), [](std::byte value) { return value != kUnknown; });
  }
}

absl::Status Interpreter::SubmitCompare(const Stream& stream, const std::byte* data,
                                        const Contents& model) {
  return backend_->RunOnHost(stream.handle(), [this, data, model] { Compare(data, model); });
}

absl::Status Interpreter::SubmitSet(const Stream& stream, std::byte* data, size_t size,
                                    std::byte value) {
  const SetParameters parameters = {data, size, value};
  if (dice_.OneIn(8)) TG_RETURN_IF_ERROR(backend_->LoadKernel(stream.device(), kSet));
  return backend_->Launch(stream.handle(), kSet, {}, std::as_bytes(std::span(&parameters, 1)));
}

absl::Status Interpreter::SubmitRead(const Stream& stream, const std::byte* data,
                                     const Contents& model) {
  TG_RETURN_IF_ERROR(SubmitCompare(stream, data, model));
  DeclareRead(*backend_, stream.handle(), data, Bytes(model.size()));
  return absl::OkStatus();
}

absl::Status Interpreter::SubmitWrite(const Stream& stream, std::byte* data, Contents& model) {
  const std::byte value = NewValue();
  TG_RETURN_IF_ERROR(SubmitSet(stream, data, model.size(), value));
  DeclareWrite(*backend_, stream.handle(), data, Bytes(model.size()));
  std::ranges::fill(model, value);
  return absl::OkStatus();
}

absl::StatusOr<Stream> Interpreter::StreamOf(const Step& step) {
  std::optional<Lane>& lane = lanes_[step.stream];
  if (lane) {
    TG_RETURN_IF_ERROR(sync_->Check(lane->stream));
    return lane->stream;
  }
  const int device = dice_.Below(program_.sim.devices);
  const std::string name = absl::StrCat(static_cast<int>(step.stream));
  if (!dice_.OneIn(3)) {
    TG_ASSIGN_OR_RETURN(const Stream own, sync_->NewStream(name, device));
    return lane.emplace(Lane{own, false}).stream;
  }
  TG_ASSIGN_OR_RETURN(const StreamHandle handle, backend_->CreateStream(device, name));
  absl::StatusOr<Stream> imported =
      sync_->ImportStream(handle, dice_.OneIn(3) ? Import::kLazy : Import::kEager, name);
  if (imported.ok()) {
    lane = {*imported, true};
  } else {
    backend_->DestroyStream(handle).IgnoreError();
  }
  return imported;
}

absl::Status Interpreter::Retire(const Step& step) {
  std::optional<Lane>& lane = lanes_[step.stream];
  if (!lane) return absl::OkStatus();
  absl::Status retired = sync_->Retire(lane->stream);
  if (!absl::IsFailedPrecondition(sync_->Check(lane->stream))) return retired;
  const Lane old = *std::exchange(lane, std::nullopt);
  return old.imported && retired.ok() ? backend_->DestroyStream(old.stream.handle()) : retired;
}

absl::Status Interpreter::Mark(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  const auto passed = std::make_shared<bool>(false);
  TG_RETURN_IF_ERROR(backend_->RunOnHost(stream.handle(), [passed] { *passed = true; }));
  TG_ASSIGN_OR_RETURN(const Point point, step.variant % 2 == 0
                                             ? sync_->Record(stream)
                                             : absl::StatusOr<Point>(sync_->Mark(stream)));
  milestones_[step.slot] = {point, passed};
  return absl::OkStatus();
}

absl::Status Interpreter::Wait(const Step& step) {
  const auto [point, passed] = milestones_[step.slot];
  if (passed == nullptr) return Mark(step);
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  TG_RETURN_IF_ERROR(sync_->Wait(stream, point));
  return backend_->RunOnHost(stream.handle(), [this, passed] {
    if (!*passed) Violate("work ran before a point that it waited for");
  });
}

absl::Status Interpreter::Await(const Step& step) {
  const Milestone& first = milestones_[step.slot];
  const Milestone& second = milestones_[step.other];
  const Fence fence = {first.point, second.point};
  const auto check = [this, flags = std::array{first.passed, second.passed}] {
    for (const std::shared_ptr<bool>& passed : flags) {
      if (passed != nullptr && !*passed) Violate("a point is complete before its work has run");
    }
  };
  if (step.variant % 3 == 0) {
    ++owed_;
    return sync_->OnComplete(fence, [this, check](const absl::Status& status) {
      --owed_;
      if (status.ok()) check();
      if (!status.ok() && !MayHaveFailedAStream()) Violate(status.ToString());
    });
  }
  if (step.variant % 3 == 1) TG_RETURN_IF_ERROR(sync_->HostWait(fence));
  TG_ASSIGN_OR_RETURN(const bool complete, sync_->Query(fence));
  if (complete) check();
  return absl::OkStatus();
}

absl::Status Interpreter::Poll(const Step& step) {
  for (int round = 0; round <= step.variant % 4; ++round) sync_->Poll();
  return absl::OkStatus();
}

absl::StatusOr<Pool> Interpreter::PoolOf(const Stream& stream) {
  std::optional<Pool>& pool = pools_[stream.device()];
  if (!pool) {
    const PoolOptions options = {.separate_small_blocks = program_.separates_small_blocks};
    TG_ASSIGN_OR_RETURN(pool, Pool::Create(sync_, budget_, stream.device(), options));
    if (program_.expects_undeclared_uses) pool->ExpectUndeclaredUses();
  }
  return *pool;
}

absl::Status Interpreter::Trim(const Step& /*step*/) {
  for (std::optional<Pool>& pool : pools_) {
    if (pool) TG_RETURN_IF_ERROR(pool->Trim().status());
  }
  return arena_ ? arena_->Trim().status() : absl::OkStatus();
}

absl::Status Interpreter::SetLimit(const Step& step) {
  if (program_.sim.has_extents && step.variant % 3 == 0)
    return budget_.SetLimit(Bytes::Unlimited());
  return budget_.SetLimit(step.variant % 2 == 0 ? program_.budget
                                                : program_.budget - Bytes(step.size));
}

absl::StatusOr<Interpreter::Raw*> Interpreter::RawOf(const Step& step) {
  std::optional<Raw>& raw = raws_[step.slot];
  if (raw) return &*raw;
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  TG_ASSIGN_OR_RETURN(Pool pool, PoolOf(stream));
  const Bytes size(step.size);
  const absl::StatusOr<Allocation> allocation = pool.Allocate(size, stream, {.label = "raw"});
  const auto unused = [](const std::optional<Pool>& p) { return !p || p->stats().live == 0_B; };
  if (!allocation.ok() && !faulted() && wrapped_blobs_ == 0 &&
      std::ranges::none_of(graphs_, [](const Graph& graph) { return graph.pool.has_value(); }) &&
      std::ranges::all_of(pools_, unused) && RoundUp(size, pool.granule()) <= budget_.limit()) {
    Violate(absl::StrCat("nothing is live, yet ", allocation.status().message()));
  }
  TG_RETURN_IF_ERROR(allocation.status());
  return &raw.emplace(
      Raw{.allocation = *allocation, .allocated_on = stream, .model = Contents(step.size)});
}

absl::Status Interpreter::RawAllocate(const Step& step) {
  TG_RETURN_IF_ERROR(RawFree(step));
  return RawOf(step).status();
}

absl::Status Interpreter::RawWrite(const Step& step) {
  TG_ASSIGN_OR_RETURN(Raw* const raw, RawOf(step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  if (stream != raw->allocated_on)
    TG_RETURN_IF_ERROR(PoolOf(raw->allocated_on)->Use(raw->allocation, stream));
  TG_RETURN_IF_ERROR(sync_->Wait(stream, raw->uses));
  TG_RETURN_IF_ERROR(SubmitWrite(stream, raw->allocation.data(), raw->model));
  raw->written = sync_->Mark(stream);
  raw->uses.Add(raw->written);
  return absl::OkStatus();
}

absl::Status Interpreter::RawRead(const Step& step) {
  TG_ASSIGN_OR_RETURN(Raw* const raw, RawOf(step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  if (stream != raw->allocated_on)
    TG_RETURN_IF_ERROR(PoolOf(raw->allocated_on)->Use(raw->allocation, stream));
  TG_RETURN_IF_ERROR(sync_->Wait(stream, raw->written));
  TG_RETURN_IF_ERROR(SubmitRead(stream, raw->allocation.data(), raw->model));
  raw->uses.Add(sync_->Mark(stream));
  return absl::OkStatus();
}

absl::Status Interpreter::RawFree(const Step& step) {
  if (!raws_[step.slot]) return absl::OkStatus();
  const Raw raw = *std::exchange(raws_[step.slot], std::nullopt);
  TG_ASSIGN_OR_RETURN(Pool pool, PoolOf(raw.allocated_on));
  const uint8_t way = step.variant % 6;
  if (way < 2) return pool.Free(raw.allocation);
  if (way < 4) return pool.Free(raw.allocation, raw.uses);

  // The service defers it, and the pool is told only what is left to wait for.
  const bool ordered = way == 4;
  auto release = [this, pool, ordered, allocation = raw.allocation,
                  allocated_on = raw.allocated_on]() mutable {
    --owed_;
    const absl::Status freed =
        pool.Free(allocation, ordered ? pool.sync().Mark(allocated_on) : Point());
    if (!freed.ok()) Violate(freed.ToString());
  };
  ++owed_;
  return ordered ? sync_->ReleaseWhenOrdered(raw.uses, raw.allocated_on, std::move(release))
                 : sync_->ReleaseWhenComplete(raw.uses, std::move(release));
}

}  // namespace tidegate::test
