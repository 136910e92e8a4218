// The C interface's swap spaces and their slots.

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "tidegate/embed/internal/c_homes.h"
#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/offload/swap_space.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct SwapHandle {
  static constexpr const char* kKind = "swap space";

  Dependents::Token token;
  EmbeddedRuntime* runtime = nullptr;
  SwapSpace space;
  ProcessStamp process;
  Dependents dependents;
};

struct SlotHandle {
  static constexpr const char* kKind = "slot";

  Dependents::Token token;
  EmbeddedRuntime* runtime = nullptr;
  SwapSlot slot;
  ProcessStamp process;
};

constinit HandleTable<tg_swap, SwapHandle, 'W', 1 << 12> swap_spaces;
constinit HandleTable<tg_slot, SlotHandle, 's', 1 << 20> slots;

// A forked child has neither the threads nor the locks.
template <typename Table, typename Handle>
auto FindInThisProcess(const Table& table, const Handle* handle) -> decltype(table.Find(handle)) {
  TG_ASSIGN_OR_RETURN(auto* const found, table.Find(handle));
  TG_RETURN_IF_ERROR(found->process.Check());
  return found;
}

absl::StatusOr<std::optional<Stream>> StreamOrHost(EmbeddedRuntime& runtime,
                                                   const tg_stream* stream) {
  if (stream == nullptr) return std::nullopt;
  return runtime.Resolve(*stream);
}

tg_status StartCopy(const tg_slot* slot, const tg_slot_copy* copy,
                    absl::Status (SwapSlot::*start)(const SwapCopy&) const) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SlotHandle* const handle, FindInThisProcess(slots, slot));
    TG_ASSIGN_OR_RETURN(const tg_slot_copy given, ReadStruct(copy, "tg_slot_copy"));
    TG_RETURN_IF_ERROR(NotNull(given.address, "the copy's address"));
    TG_ASSIGN_OR_RETURN(const auto natives, SpanOf(given.after, given.after_count, "`after`"));
    SwapCopy made = {.offset = Bytes(given.offset),
                     .memory = {static_cast<std::byte*>(given.address), given.size},
                     .padded = given.padded != 0};
    for (tg_stream native : natives) {
      TG_ASSIGN_OR_RETURN(made.after.emplace_back(), handle->runtime->Resolve(native));
    }
    return (handle->slot.*start)(made);
  });
}

absl::StatusOr<SwapSlot> NewSlot(const SwapSpace& space, std::string name, Bytes size,
                                 const char* path, uint64_t offset) {
  if (path == nullptr) return space.NewSlot(std::move(name), size);
  TG_ASSIGN_OR_RETURN(const FileRange range, FileRange::Open(path, offset, size));
  return space.NewSlot(std::move(name), range);
}

}  // namespace

tg_status tg_swap_open(tg_runtime* runtime, tg_homes* homes, tg_swap** swap) {
  return Guard(swap, [=]() -> absl::StatusOr<tg_swap*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    TG_ASSIGN_OR_RETURN(const HomesHandle* const set, home_sets.Find(homes));
    TG_ASSIGN_OR_RETURN(SwapSpace space, SwapSpace::Create(owner->embedded->runtime(), set->homes));
    return swap_spaces.Add(std::make_unique<SwapHandle>(
        SwapHandle{owner->dependents.Add(), owner->embedded.get(), std::move(space)}));
  });
}

tg_status tg_swap_close(tg_swap* swap) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SwapHandle* const handle, swap_spaces.Find(swap));
    TG_RETURN_IF_ERROR(handle->dependents.CheckClosable("swap space", "slots"));
    return swap_spaces.Close(swap);
  });
}

tg_status tg_swap_next_pass(tg_swap* swap, const tg_stream* stream) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SwapHandle* const handle, FindInThisProcess(swap_spaces, swap));
    TG_ASSIGN_OR_RETURN(const auto on, StreamOrHost(*handle->runtime, stream));
    handle->space.NextPass(on);
    return absl::OkStatus();
  });
}

tg_status tg_swap_trim(tg_swap* swap) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SwapHandle* const handle, FindInThisProcess(swap_spaces, swap));
    handle->space.Trim();
    return absl::OkStatus();
  });
}

tg_status tg_swap_stats(tg_swap* swap, tg_swap_usage* usage) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SwapHandle* const handle, FindInThisProcess(swap_spaces, swap));
    const SwapStats stats = handle->space.stats();
    return WriteStruct(
        tg_swap_usage{.in_memory = stats.in_memory.count(),
                      .spilled = stats.spilled.count(),
                      .passes = stats.steady.passes,
                      .seconds = absl::ToDoubleSeconds(stats.steady.time),
                      .waited_seconds = absl::ToDoubleSeconds(stats.steady.waited),
                      .first_pass_wait_seconds = absl::ToDoubleSeconds(stats.first.waited)},
        usage, "tg_swap_usage");
  });
}

tg_status tg_slot_open(tg_swap* swap, const char* name, uint64_t size, const char* path,
                       uint64_t offset, tg_slot** slot) {
  return Guard(slot, [=]() -> absl::StatusOr<tg_slot*> {
    TG_ASSIGN_OR_RETURN(const SwapHandle* const owner, FindInThisProcess(swap_spaces, swap));
    TG_ASSIGN_OR_RETURN(SwapSlot made, NewSlot(owner->space, std::string(TextOf(name, "unnamed")),
                                               Bytes(size), path, offset));
    return slots.Add(std::make_unique<SlotHandle>(
        SlotHandle{owner->dependents.Add(), owner->runtime, std::move(made)}));
  });
}

tg_status tg_slot_close(tg_slot* slot) {
  return Guard([=] { return slots.Close(slot); });
}

tg_status tg_slot_load(tg_slot* slot, const tg_slot_copy* copy) {
  return StartCopy(slot, copy, &SwapSlot::Load);
}

tg_status tg_slot_store(tg_slot* slot, const tg_slot_copy* copy) {
  return StartCopy(slot, copy, &SwapSlot::Store);
}

tg_status tg_slot_wait(tg_slot* slot, const tg_stream* stream) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const SlotHandle* const handle, FindInThisProcess(slots, slot));
    TG_ASSIGN_OR_RETURN(const auto on, StreamOrHost(*handle->runtime, stream));
    return handle->slot.Wait(on);
  });
}

tg_status tg_slot_query(tg_slot* slot, int32_t* ready) {
  return Guard(ready, [=]() -> absl::StatusOr<int32_t> {
    TG_ASSIGN_OR_RETURN(const SlotHandle* const handle, FindInThisProcess(slots, slot));
    return handle->slot.Query();
  });
}

tg_status tg_slot_address(tg_slot* slot, void** address) {
  return Guard(address, [=]() -> absl::StatusOr<void*> {
    TG_ASSIGN_OR_RETURN(const SlotHandle* const handle, FindInThisProcess(slots, slot));
    return handle->slot.address();
  });
}

tg_status tg_slot_take_writes(tg_slot* slot, int32_t* written) {
  return Guard(written, [=]() -> absl::StatusOr<int32_t> {
    TG_ASSIGN_OR_RETURN(const SlotHandle* const handle, FindInThisProcess(slots, slot));
    return handle->slot.TakeWrites();
  });
}
