// The C interface's offloader and leases.

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/embed/internal/c_homes.h"
#include "tidegate/embed/internal/c_plan.h"
#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/offload/offloader.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct OffloaderHandle {
  static constexpr const char* kKind = "offloader";

  Dependents::Token token;
  EmbeddedRuntime* runtime = nullptr;
  Offloader offloader;
  Dependents dependents;
};

struct LeaseHandle {
  static constexpr const char* kKind = "lease";

  Dependents::Token token;
  ProcessStamp process;
  Lease lease;
};

constinit HandleTable<tg_offloader, OffloaderHandle, 'O', 1 << 12> offloaders;
constinit HandleTable<tg_lease, LeaseHandle, 'L', 1 << 16> leases;

template <typename Body>
auto OnOffloader(const tg_offloader* handle, Body body) {
  return [=]() -> std::invoke_result_t<Body, Offloader&> {
    TG_ASSIGN_OR_RETURN(OffloaderHandle* const found, offloaders.Find(handle));
    return body(found->offloader);
  };
}

absl::StatusOr<StorageId> AddStorage(Offloader& offloader, const tg_storage_info& info) {
  std::string name(TextOf(info.name, "unnamed"));
  const Bytes size(info.size);
  const std::array homes = {info.path != nullptr, info.memory != nullptr, info.home != nullptr};
  if (std::ranges::count(homes, true) > 1)
    return absl::InvalidArgumentError("give a storage only one of a path, memory and a home");
  if (info.path == nullptr && (info.offset != 0 || info.in_place != 0))
    return absl::InvalidArgumentError("`offset` and `in_place` need a `path`");
  if (info.memory == nullptr && (info.writable != 0 || info.pinned != 0))
    return absl::InvalidArgumentError("`writable` and `pinned` need `memory`");
  if (info.home != nullptr) {
    TG_ASSIGN_OR_RETURN(const HomeHandle* const handle, mapped_homes.Find(info.home));
    return offloader.AddStorage(std::move(name), handle->home);
  }
  if (info.path != nullptr) {
    TG_ASSIGN_OR_RETURN(const FileRange range, FileRange::Open(info.path, info.offset, size));
    return offloader.AddStorage(
        std::move(name), range,
        info.in_place != 0 ? FilePlacement::kInPlace : FilePlacement::kAligned);
  }
  if (info.memory == nullptr) return offloader.AddStorage(std::move(name), size);
  return offloader.AddStorage(std::move(name),
                              HostRange{info.memory, size, info.writable != 0, info.pinned != 0});
}

absl::StatusOr<StorageId> AdoptBlock(OffloaderHandle& owner, std::string name, const void* address,
                                     Bytes size, const Stream& stream) {
  PointerTable& table = owner.runtime->raw_pool().table();
  const std::optional<Allocation> block = table.Remove(address);
  if (!block) {
    return absl::InvalidArgumentError(
        "the address is not a block from tg_pool_allocate(). For other memory, give a release "
        "function.");
  }
  absl::StatusOr<StorageId> adopted =
      block->size() == size
          ? owner.offloader.Adopt(std::move(name), *block, stream)
          : absl::InvalidArgumentError(absl::StrCat("the block has ", block->size().count(),
                                                    " bytes, not ", size.count()));
  if (!adopted.ok()) table.Add(*block);
  return adopted;
}

absl::StatusOr<StorageId> AdoptForeign(Offloader& offloader, std::string name, DeviceRange range,
                                       const Stream& stream, tg_callback release, void* user) {
  // The caller keeps the memory after an error, so the release counts only once it is adopted.
  const auto adopted = std::make_shared<bool>(false);
  range.owner = {range.data, [=](const void* /*data*/) {
                   if (*adopted) release(user);
                 }};
  absl::StatusOr<StorageId> storage = offloader.Adopt(std::move(name), range, stream);
  *adopted = storage.ok();
  return storage;
}

absl::StatusOr<tg_lease*> OpenLease(const tg_offloader* handle, tg_unit unit,
                                    std::optional<tg_stream> native, int32_t access) {
  TG_ASSIGN_OR_RETURN(OffloaderHandle* const owner, offloaders.Find(handle));
  TG_RETURN_IF_ERROR(CheckConstant(access, TG_WRITE, "the access"));
  const LeaseAccess mode = access == TG_WRITE ? LeaseAccess::kWrite : LeaseAccess::kRead;
  auto opened = std::make_unique<LeaseHandle>(LeaseHandle{owner->dependents.Add()});
  if (native) {
    TG_ASSIGN_OR_RETURN(const Stream stream, owner->runtime->Resolve(*native));
    TG_ASSIGN_OR_RETURN(opened->lease, owner->offloader.Acquire(UnitId{unit}, stream, mode, {}));
  } else {
    TG_ASSIGN_OR_RETURN(opened->lease, owner->offloader.AcquireOnHost(UnitId{unit}, mode, {}));
  }
  return leases.Add(std::move(opened));
}

}  // namespace

tg_status tg_offloader_open(tg_runtime* runtime, const tg_offload_options* options,
                            tg_offloader** offloader) {
  return Guard(offloader, [=]() -> absl::StatusOr<tg_offloader*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    TG_ASSIGN_OR_RETURN(const tg_offload_options given, ReadStruct(options, "tg_offload_options"));
    const auto size = [](uint64_t bytes) { return bytes == 0 ? Bytes() : LimitOf(bytes); };
    OffloadOptions settings = {.reserved = size(given.reserved),
                               .pageable_limit = size(given.pageable_limit),
                               .spill_limit = LimitOf(given.spill_limit),
                               .spill_dir = std::string(TextOf(given.spill_dir)),
                               .cache_files = given.cache_files != 0};
    if (given.pinned_limit != 0) settings.pinned_limit = LimitOf(given.pinned_limit);
    if (given.budget != 0) settings.budget = LimitOf(given.budget);
    if (given.granule != 0) settings.pool.granule = Bytes(given.granule);
    if (given.homes != nullptr) {
      TG_ASSIGN_OR_RETURN(const HomesHandle* const homes, home_sets.Find(given.homes));
      settings.homes = homes->homes;
    }
    if (std::isnan(given.lease_timeout))
      return absl::InvalidArgumentError("lease_timeout is not a number");
    if (given.lease_timeout != 0)
      settings.lease_timeout = absl::Seconds(std::max(given.lease_timeout, 0.0));
    TG_ASSIGN_OR_RETURN(Offloader created, Offloader::Create(owner->embedded->runtime(), settings));
    return offloaders.Add(std::make_unique<OffloaderHandle>(
        OffloaderHandle{owner->dependents.Add(), owner->embedded.get(), std::move(created)}));
  });
}

tg_status tg_offloader_close(tg_offloader* offloader) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const OffloaderHandle* const handle, offloaders.Find(offloader));
    TG_RETURN_IF_ERROR(handle->dependents.CheckClosable("offloader", "leases"));
    return offloaders.Close(offloader);
  });
}

tg_status tg_offloader_add_storage(tg_offloader* offloader, const tg_storage_info* info,
                                   tg_storage* storage) {
  return Guard(storage, OnOffloader(offloader, [=](Offloader& o) -> absl::StatusOr<tg_storage> {
                 TG_RETURN_IF_ERROR(NotNull(info, "tg_storage_info"));
                 TG_ASSIGN_OR_RETURN(const tg_storage_info given,
                                     ReadStruct(info, "tg_storage_info"));
                 TG_ASSIGN_OR_RETURN(const StorageId id, AddStorage(o, given));
                 return static_cast<tg_storage>(id);
               }));
}

tg_status tg_offloader_adopt(tg_offloader* offloader, const char* name, void* address,
                             uint64_t size, tg_stream stream, tg_callback release, void* user,
                             tg_storage* storage) {
  return Guard(storage, [=]() -> absl::StatusOr<tg_storage> {
    TG_ASSIGN_OR_RETURN(OffloaderHandle* const owner, offloaders.Find(offloader));
    TG_ASSIGN_OR_RETURN(const Stream ready_on, owner->runtime->Resolve(stream));
    const std::string label(TextOf(name, "unnamed"));
    TG_ASSIGN_OR_RETURN(const StorageId id,
                        release == nullptr
                            ? AdoptBlock(*owner, label, address, Bytes(size), ready_on)
                            : AdoptForeign(owner->offloader, label, {address, Bytes(size)},
                                           ready_on, release, user));
    return static_cast<tg_storage>(id);
  });
}

tg_status tg_offloader_add_part(tg_offloader* offloader, const char* name, tg_storage whole,
                                uint64_t offset, uint64_t size, tg_storage* part) {
  return Guard(part, OnOffloader(offloader, [=](Offloader& o) -> absl::StatusOr<tg_storage> {
                 TG_ASSIGN_OR_RETURN(const StorageId id,
                                     o.AddPart(std::string(TextOf(name, "unnamed")),
                                               StorageId{whole}, Bytes(offset), Bytes(size)));
                 return static_cast<tg_storage>(id);
               }));
}

tg_status tg_offloader_remove_storage(tg_offloader* offloader, tg_storage storage) {
  return Guard(
      OnOffloader(offloader, [=](Offloader& o) { return o.RemoveStorage(StorageId{storage}); }));
}

tg_status tg_offloader_add_unit(tg_offloader* offloader, const char* name, const tg_storage* reads,
                                size_t read_count, const tg_storage* writes, size_t write_count,
                                tg_unit* unit) {
  return Guard(unit, OnOffloader(offloader, [=](Offloader& o) -> absl::StatusOr<tg_unit> {
                 Unit added = {std::string(TextOf(name, "unnamed"))};
                 TG_ASSIGN_OR_RETURN(added.reads,
                                     IdsOf<StorageId>(reads, read_count, "an array of storages"));
                 TG_ASSIGN_OR_RETURN(added.writes,
                                     IdsOf<StorageId>(writes, write_count, "an array of storages"));
                 TG_ASSIGN_OR_RETURN(const UnitId id, o.AddUnit(std::move(added)));
                 return static_cast<tg_unit>(id);
               }));
}

tg_status tg_offloader_add_unit_on_demand(tg_offloader* offloader, const char* name,
                                          const tg_storage* reads, size_t read_count,
                                          tg_unit* unit) {
  return Guard(unit, OnOffloader(offloader, [=](Offloader& o) -> absl::StatusOr<tg_unit> {
                 Unit added = {.name = std::string(TextOf(name, "unnamed")), .on_demand = true};
                 TG_ASSIGN_OR_RETURN(added.reads,
                                     IdsOf<StorageId>(reads, read_count, "an array of storages"));
                 TG_ASSIGN_OR_RETURN(const UnitId id, o.AddUnit(std::move(added)));
                 return static_cast<tg_unit>(id);
               }));
}

tg_status tg_offloader_remove_unit(tg_offloader* offloader, tg_unit unit) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) { return o.RemoveUnit(UnitId{unit}); }));
}

tg_status tg_offloader_set_order(tg_offloader* offloader, const tg_unit* units, const size_t* steps,
                                 size_t count) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    TG_ASSIGN_OR_RETURN(std::vector<UnitUse> order, OrderOf(units, steps, count));
    return o.SetOrder(std::move(order));
  }));
}

tg_status tg_offloader_end_pass(tg_offloader* offloader) {
  return Guard(OnOffloader(offloader, [](Offloader& o) { return o.EndPass(); }));
}

tg_status tg_offloader_hold(tg_offloader* offloader, const char* unit_name) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) {
    return unit_name != nullptr ? o.Hold(unit_name) : IsNull("the name");
  }));
}

tg_status tg_offloader_remove_hold(tg_offloader* offloader, const char* unit_name) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) {
    return unit_name != nullptr ? o.RemoveHold(unit_name) : IsNull("the name");
  }));
}

tg_status tg_offloader_plan(tg_offloader* offloader, tg_plan* plan, uint8_t* resident,
                            size_t count) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const Plan made, o.plan());
    return WritePlan(made, plan, resident, count);
  }));
}

tg_status tg_offloader_prefetch(tg_offloader* offloader, tg_unit unit) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) { return o.Prefetch(UnitId{unit}); }));
}

tg_status tg_offloader_read(tg_offloader* offloader, tg_storage storage, void* to, uint64_t size) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const auto bytes, SpanOf(static_cast<std::byte*>(to), size, "the target"));
    return o.Read(StorageId{storage}, bytes);
  }));
}

tg_status tg_offloader_read_rows(tg_offloader* offloader, tg_storage storage, uint64_t row_size,
                                 const uint64_t* rows, size_t count, void* to) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    uint64_t size = 0;
    if (__builtin_mul_overflow(row_size, count, &size))
      return absl::InvalidArgumentError("the size of the rows overflows");
    TG_ASSIGN_OR_RETURN(const auto numbers, SpanOf(rows, count, "the array of rows"));
    TG_ASSIGN_OR_RETURN(const auto bytes, SpanOf(static_cast<std::byte*>(to), size, "the target"));
    return o.ReadRows(StorageId{storage}, Bytes(row_size), numbers, bytes);
  }));
}

tg_status tg_offloader_write(tg_offloader* offloader, tg_storage storage, const void* from,
                             uint64_t size) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const auto bytes,
                        SpanOf(static_cast<const std::byte*>(from), size, "the source"));
    return o.Write(StorageId{storage}, bytes);
  }));
}

tg_status tg_offloader_discard(tg_offloader* offloader, tg_storage storage) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) { return o.Discard(StorageId{storage}); }));
}

tg_status tg_offloader_send_home(tg_offloader* offloader, tg_storage storage) {
  return Guard(
      OnOffloader(offloader, [=](Offloader& o) { return o.SendHome(StorageId{storage}); }));
}

tg_status tg_offloader_flush_storage(tg_offloader* offloader, tg_storage storage) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) { return o.Flush(StorageId{storage}); }));
}

tg_status tg_offloader_reload(tg_offloader* offloader, tg_storage storage) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) { return o.Reload(StorageId{storage}); }));
}

tg_status tg_offloader_take_writes(tg_offloader* offloader, const tg_storage* storages,
                                   size_t count, size_t* written) {
  return Guard(written, OnOffloader(offloader, [=](Offloader& o) -> absl::StatusOr<size_t> {
                 if (storages == nullptr) return o.TakeWrites();
                 TG_ASSIGN_OR_RETURN(const std::vector<StorageId> ids,
                                     IdsOf<StorageId>(storages, count, "an array of storages"));
                 return o.TakeWrites(ids);
               }));
}

tg_status tg_offloader_flush(tg_offloader* offloader) {
  return Guard(OnOffloader(offloader, [](Offloader& o) { return o.Flush(); }));
}

tg_status tg_offloader_set_budget(tg_offloader* offloader, uint64_t budget) {
  return Guard(
      OnOffloader(offloader, [=](Offloader& o) { return o.budget().SetLimit(LimitOf(budget)); }));
}

tg_status tg_offloader_park(tg_offloader* offloader) {
  return Guard(OnOffloader(offloader, [](Offloader& o) { return o.Park(); }));
}

tg_status tg_offloader_stats(tg_offloader* offloader, tg_offload_stats* stats) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) {
    const OffloadStats s = o.stats();
    return WriteStruct(
        tg_offload_stats{0, s.loaded.count(), s.stored.count(), s.on_device.count(),
                         s.peak_on_device.count(), s.pinned.count(), s.pageable.count(),
                         s.spilled.count(), s.misses, absl::ToDoubleSeconds(s.waited),
                         s.reserved.count(), s.peak_reserved.count()},
        stats, "tg_offload_stats");
  }));
}

tg_status tg_offloader_verdict(tg_offloader* offloader, uint64_t others, tg_verdict* verdict) {
  return Guard(OnOffloader(offloader, [=](Offloader& o) -> absl::Status {
    thread_local std::string text;
    TG_ASSIGN_OR_RETURN(const Verdict made,
                        o.verdict(others == 0 ? std::nullopt : std::optional(Bytes(others))));
    text = made.text;
    return WriteStruct(tg_verdict{0, made.steady.passes > 0 ? made.steady.wait_share() : -1,
                                  absl::ToDoubleSeconds(made.first.waited),
                                  made.budget.value_or(Bytes()).count(), text.c_str()},
                       verdict, "tg_verdict");
  }));
}

tg_status tg_lease_open(tg_offloader* offloader, tg_unit unit, tg_stream stream, int32_t access,
                        tg_lease** lease) {
  return Guard(lease, [=] { return OpenLease(offloader, unit, stream, access); });
}

tg_status tg_lease_open_on_host(tg_offloader* offloader, tg_unit unit, int32_t access,
                                tg_lease** lease) {
  return Guard(lease, [=] { return OpenLease(offloader, unit, std::nullopt, access); });
}

tg_status tg_lease_address(tg_lease* lease, tg_storage storage, void** address) {
  return Guard(address, [=]() -> absl::StatusOr<void*> {
    TG_ASSIGN_OR_RETURN(const LeaseHandle* const handle, leases.Find(lease));
    TG_RETURN_IF_ERROR(handle->process.Check());
    // C has one function for both kinds of access.
    return const_cast<std::byte*>(handle->lease.bytes(StorageId{storage}).data());
  });
}

tg_status tg_lease_close(tg_lease* lease) {
  return Guard([=] { return leases.Close(lease); });
}
