// A large range of addresses, from which mapped homes are cut so that they share one mapping.
//
// Each home has a slot of whole pages. A slot shows the same pages of a region that is as large as
// the chunk, so neighbouring slots show neighbouring pages of one file, and the kernel keeps them
// in one mapping. A home that has to leave its pages (to a forked child, or because they are a
// checkpoint's) moves to the same place in a newer region, and merges there with the neighbours
// that have moved:
//
//   chunk           | a | b | c | d | free  |
//   older region    | . | . | c | . |       |   A child still reads a, b and d here.
//   newest region   | a | b |   | d |       |
//
// Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_CHUNK_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_CHUNK_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/io/mapping.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/internal/host/backing_file.h"
#include "tidegate/offload/internal/host/forks.h"
#include "tidegate/offload/internal/host/free_list.h"
#include "tidegate/offload/internal/host/host_store.h"

namespace tidegate::internal {

class Chunk final : public std::enable_shared_from_this<Chunk>, private ForkListener {
 public:
  class Slot;

  // REQUIRES: a shared_ptr owns it. A null `page_map` means that writes are found by comparing.
  Chunk(std::unique_ptr<Mapping> mapping, std::shared_ptr<const PageMap> page_map);
  Chunk(const Chunk&) = delete;
  Chunk& operator=(const Chunk&) = delete;
  ~Chunk();

  Bytes size() const { return Bytes(mapping_->pages().size()); }

  // Any free pages, which have no contents until Show(). Null if there are too few in a row.
  std::shared_ptr<Slot> Take(Bytes size);
  // These pages of the mapping that the chunk was made with. Null if they are taken, or if Show()
  // has changed that mapping.
  std::shared_ptr<Slot> TakeOriginal(Interval pages);

 private:
  // A slot whose writes go straight to the file.
  struct SharedSlot {
    uint64_t size = 0;
    const Region* region = nullptr;
  };

  struct NewestRegion {
    std::weak_ptr<Region> region;
    // How many regions of this tier the chunk has had.
    uint64_t number = 0;
  };

  // Makes every slot private, so that from here on neither process sees the other's writes.
  void BeforeFork() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);
  void InChild() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

  // Maps the free pages on both sides too, or they would keep the neighbours from merging.
  absl::Status Map(Interval pages, const Region& region, Mapping::Mode mode)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

  const std::unique_ptr<Mapping> mapping_;
  const std::shared_ptr<const PageMap> page_map_;

  FreeList free_ ABSL_GUARDED_BY(fork_mutex);
  // By the start of the slot.
  std::map<uint64_t, SharedSlot> shared_ ABSL_GUARDED_BY(fork_mutex);
  bool remapped_ ABSL_GUARDED_BY(fork_mutex) = false;

  Mutex regions_mu_;
  // By Tier.
  std::array<NewestRegion, 2> newest_ ABSL_GUARDED_BY(regions_mu_);
};

// One home's addresses. Its extents keep it alive, so no two homes ever get the same pages of a
// region. Thread-compatible.
class Chunk::Slot : public std::enable_shared_from_this<Slot> {
 public:
  Slot(std::shared_ptr<Chunk> chunk, Interval pages) : chunk_(std::move(chunk)), pages_(pages) {}
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot();

  std::span<std::byte> pages() const {
    return chunk_->mapping_->pages().subspan(pages_.start, pages_.size);
  }
  const PageMap* page_map() const { return chunk_->page_map_.get(); }

  // Zeros, at this slot's place in a region that the slot has not used before.
  absl::StatusOr<std::shared_ptr<Extent>> NewExtent(HostStore& store, Tier tier,
                                                    Quota::Charge charge);
  // Maps the extent at the slot's addresses. Private writes are lost.
  // REQUIRES: the extent is this slot's, and lives until the next Show() or Clear().
  absl::Status Show(const Extent& extent, Mapping::Mode mode)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);
  // What the last Show() asked for, except that a fork makes every slot private.
  Mapping::Mode mode() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

  // Takes the pages out of the process's memory. Private writes are lost.
  void Drop() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);
  // The same, for a home that is gone.
  void Clear() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

 private:
  const std::shared_ptr<Chunk> chunk_;
  const Interval pages_;
  // By Tier: the number of the last region in which the slot had an extent.
  std::array<uint64_t, 2> last_region_ = {};
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_CHUNK_H_
