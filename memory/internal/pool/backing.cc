#include "tidegate/memory/internal/pool/backing.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

class DeviceBacking final : public Backing {
 public:
  DeviceBacking(Backend& backend, int device, Traits traits, const DeviceInfo& info)
      : Backing(std::move(traits)),
        backend_(backend),
        device_(device),
        mapping_unit_(info.can_map ? std::optional(info.granule) : std::nullopt) {}

  ~DeviceBacking() override {
    if (reservation_.empty() || mapped_ > Bytes()) return;
    backend_.Unreserve(device_, reservation_.data(), Bytes(reservation_.size())).IgnoreError();
  }

  absl::StatusOr<std::span<std::byte>> Reserve() override {
    if (!mapping_unit_) return reservation_;
    // Live blocks never move, so the range needs room for holes between them. Reserving addresses
    // costs no memory.
    const Bytes granule = traits().granule;
    const Bytes size = RoundUp(4 * traits().capacity, granule);
    // The backend aligns only to its own unit.
    const Bytes padded = size + granule - *mapping_unit_;
    const absl::StatusOr<std::byte*> start = backend_.Reserve(device_, padded);
    if (absl::IsAborted(start.status())) return start.status();
    if (!start.ok()) return reservation_;
    reservation_ = {*start, padded.count()};
    return reservation_.subspan(-reinterpret_cast<uintptr_t>(*start) % granule.count(),
                                size.count());
  }

  absl::StatusOr<std::byte*> Allocate(Bytes size) override {
    return backend_.Allocate(device_, size);
  }

  absl::Status Map(std::span<std::byte> run, const Ranges& blocks) override {
    std::byte* done = run.data();
    const auto map_up_to = [&](std::byte* end, bool as_extent) {
      const Bytes size(end - done);
      if (size == Bytes()) return absl::OkStatus();
      TG_RETURN_IF_ERROR(as_extent ? backend_.MapExtent(device_, done, size)
                                   : backend_.Map(device_, done, size));
      if (as_extent) mutable_extents().Add({done, end});
      mapped_ += size;
      done = end;
      return absl::OkStatus();
    };
    const auto map_all = [&] {
      for (const std::span<std::byte> extent :
           traits().has_extents ? Extents::Plan(run, blocks, traits().granule, traits().capacity)
                                : Ranges()) {
        TG_RETURN_IF_ERROR(map_up_to(extent.data(), /*as_extent=*/false));
        TG_RETURN_IF_ERROR(map_up_to(extent.data() + extent.size(), /*as_extent=*/true));
      }
      return map_up_to(run.data() + run.size(), /*as_extent=*/false);
    };
    absl::Status status = map_all();
    if (status.ok() || done == run.data()) return status;
    // The caller takes an error to mean that nothing is mapped.
    if (const absl::Status undone = GiveBack(run.data(), Bytes(done - run.data())); !undone.ok())
      return absl::AbortedError(absl::StrCat("cannot undo a failed mapping: ", undone.message()));
    return status;
  }

  absl::Status GiveBack(std::byte* address, Bytes size) override {
    if (reservation_.empty()) return backend_.Free(device_, address, size);
    TG_RETURN_IF_ERROR(backend_.Unmap(device_, address, size));
    mutable_extents().Remove({address, size.count()});
    mapped_ -= size;
    return absl::OkStatus();
  }

 private:
  Backend& backend_;
  const int device_;
  // Unset if the device cannot map.
  const std::optional<Bytes> mapping_unit_;
  std::span<std::byte> reservation_;
  Bytes mapped_;
};

class HostBacking final : public Backing {
 public:
  HostBacking(Backend& backend, Bytes chunk, bool pin, WarningSink warn)
      : Backing({.name = "the pinned arena",
                 .host_accessible = true,
                 .alignment = 64_B,
                 .granule = Bytes(sysconf(_SC_PAGESIZE)),
                 .capacity = Bytes::Unlimited()}),
        backend_(backend),
        chunk_(chunk),
        pin_(pin),
        warn_(std::move(warn)) {}

  // The arena doubles until it grows by whole chunks. A segment is a whole multiple of the request,
  // because sizes tend to repeat and a remainder that nothing fits would be pinned for nothing.
  Bytes PreferredSegment(Bytes size, Bytes reserved) const override {
    const Bytes target = std::min(std::max(reserved, 1_MiB), chunk_);
    const uint64_t requests = std::max<uint64_t>(1, target.count() / size.count());
    return RoundUp(requests * size, traits().granule);
  }

  absl::StatusOr<std::byte*> Allocate(Bytes size) override {
    // The segment is aligned to a huge page. Otherwise each of its ends could need small pages.
    constexpr size_t kHugePage = size_t{2} << 20;
    const size_t slack = size.count() >= kHugePage ? kHugePage : 0;
    void* memory = mmap(nullptr, size.count() + slack, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return absl::ResourceExhaustedError("the system is out of memory");
    const size_t head = slack == 0 ? 0 : -reinterpret_cast<uintptr_t>(memory) % kHugePage;
    std::byte* const chunk = static_cast<std::byte*>(memory) + head;
    if (head > 0) munmap(memory, head);
    if (slack > head) munmap(chunk + size.count(), slack - head);
    madvise(chunk, size.count(), MADV_HUGEPAGE);  // Only advice.
    if (pin_) Pin(chunk, size);
    return chunk;
  }

  absl::Status GiveBack(std::byte* address, Bytes size) override {
    backend_.Annotate({.what = Annotation::What::kRelease,
                       .address = address,
                       .size = size,
                       .label = "arena chunk",
                       .where = std::source_location::current()});
    if (pinned_chunks_.contains(address)) {
      TG_RETURN_IF_ERROR(backend_.Unpin(address, size));
      pinned_chunks_.erase(address);
      pinned_ -= size.count();
    }
    munmap(address, size.count());
    return absl::OkStatus();
  }

  Bytes pinned() const override { return Bytes(pinned_); }

 private:
  void Pin(std::byte* chunk, Bytes size) {
    const absl::Status status = backend_.Pin(chunk, size);
    if (status.ok()) {
      pinned_chunks_.insert(chunk);
      pinned_ += size.count();
    } else if (!std::exchange(warned_, true)) {
      warn_(absl::StrCat("going on with pageable memory, which can make copies slower: ",
                         status.message()));
    }
  }

  Backend& backend_;
  const Bytes chunk_;
  const bool pin_;
  const WarningSink warn_;
  bool warned_ = false;
  absl::flat_hash_set<std::byte*> pinned_chunks_;
  std::atomic<uint64_t> pinned_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backing>> Backing::ForDevice(Backend& backend, int device,
                                                            const PoolOptions& options) {
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, backend.DescribeDevice(device));
  const Bytes granule = options.granule.value_or(info.granule);
  if (!std::has_single_bit(granule.count()) || granule < info.granule) {
    return absl::InvalidArgumentError(absl::StrCat("a pool's granule must be a power of two from ",
                                                   info.granule, " up, not ", granule.count(),
                                                   " bytes"));
  }
  if (!std::has_single_bit(options.alignment.count()) || options.alignment < 256_B ||
      options.alignment > granule) {
    return absl::InvalidArgumentError(
        absl::StrCat("a pool's alignment must be a power of two from 256 bytes to ", granule,
                     ", not ", options.alignment.count(), " bytes"));
  }
  Traits traits = {.name = info.name,
                   .device = device,
                   .host_accessible = info.host_accessible,
                   .alignment = options.alignment,
                   .granule = granule,
                   .capacity = info.memory,
                   .small_size = options.separate_small_blocks ? granule / 8 : Bytes(),
                   .has_extents = info.has_extents};
  return std::make_unique<DeviceBacking>(backend, device, std::move(traits), info);
}

std::unique_ptr<Backing> Backing::ForHost(Backend& backend, Bytes chunk, bool pin,
                                          WarningSink warn) {
  return std::make_unique<HostBacking>(backend, chunk, pin, std::move(warn));
}

}  // namespace tidegate::internal
