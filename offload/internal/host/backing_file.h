// The files behind a HostStore, and the two ways in which a part of one is owned.
//
//   BackingFile  a sparse file, in RAM or on a disk, with a free list of its offsets
//   Region       a range of those offsets, which takes no space by itself
//   Extent       pages of a region that have space, and hold one home's contents
//
// Each keeps the one above it alive, so a file is closed with its last extent. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_BACKING_FILE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_BACKING_FILE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/io/mapping.h"
#include "tidegate/io/spill_file.h"
#include "tidegate/offload/internal/host/free_list.h"
#include "tidegate/offload/internal/host/quota.h"

namespace tidegate::internal {

enum class Tier : uint8_t { kMemory, kDisk };

struct BackingFile {
  const std::shared_ptr<SpillFile> file;
  const Tier tier;
  Mutex mu;
  FreeList offsets ABSL_GUARDED_BY(mu){Bytes::Unlimited().count()};
};

class Region {
 public:
  // REQUIRES: `size` is whole pages, and not zero.
  static absl::StatusOr<std::shared_ptr<Region>> Create(std::shared_ptr<BackingFile> backing,
                                                        Bytes size);

  Region(std::shared_ptr<BackingFile> backing, Interval offsets)
      : backing_(std::move(backing)), offsets_(offsets) {}
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  const std::shared_ptr<SpillFile>& file() const { return backing_->file; }
  Tier tier() const { return backing_->tier; }
  // Where it starts in the file.
  uint64_t offset() const { return offsets_.start; }
  // A shared mapping of the region, for transfers: through a home's own mapping their writes would
  // look like the user's. REQUIRES: the region is in memory.
  std::byte* view() const { return view_->pages().data(); }

 private:
  const std::shared_ptr<BackingFile> backing_;
  const Interval offsets_;
  std::unique_ptr<Mapping> view_;
};

class Extent {
 public:
  // Allocates space for `pages`, which count from the region's start, and fills them with zeros. A
  // full disk shows here. `reservation` is released once that space has been given back.
  static absl::StatusOr<std::shared_ptr<Extent>> Create(
      std::shared_ptr<Region> region, Interval pages, Quota::Charge charge,
      std::shared_ptr<const void> reservation = nullptr);

  Extent(std::shared_ptr<Region> region, Interval pages, Quota::Charge charge,
         std::shared_ptr<const void> reservation);
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent();

  const Region& region() const { return *region_; }
  SpillFile& file() const { return *region_->file(); }
  // Where it starts in the file.
  uint64_t offset() const { return region_->offset() + pages_.start; }
  Bytes size() const { return Bytes(pages_.size); }
  // REQUIRES: it is in memory.
  std::byte* view() const { return region_->view() + pages_.start; }

  // Makes the destructor leave the contents in the file, for a forked child that still reads them.
  // The kernel frees them with the file. REQUIRES: the file gets no further extent.
  void KeepContents() { keeps_contents_ = true; }

 private:
  const std::shared_ptr<const void> reservation_;
  const std::shared_ptr<Region> region_;
  const Interval pages_;
  const Quota::Charge charge_;
  std::atomic<bool> keeps_contents_ = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_BACKING_FILE_H_
