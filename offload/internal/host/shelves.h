// The two files behind mapped homes, one in memory and one on a disk, and the scheduler's way to
// them.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_SHELVES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_SHELVES_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/io/file.h"
#include "tidegate/io/mapping.h"
#include "tidegate/offload/mapped_home.h"

namespace tidegate::internal {

// Whole pages of a shelf, which go back to the system with the last pointer to this.
struct Place {
  std::shared_ptr<File> file;
  uint64_t offset = 0;
  Bytes size;
  bool in_memory = false;
};

// Thread-safe.
class Shelves : public std::enable_shared_from_this<Shelves> {
 public:
  enum class Choice : uint8_t { kFirstWithRoom, kMemory, kDisk };

  explicit Shelves(MappedHomesOptions options);

  absl::StatusOr<std::shared_ptr<const Place>> Take(Bytes pages, Choice choice);
  Bytes used(bool in_memory) const { return Bytes((in_memory ? memory_ : disk_).used); }

  // Null if writes must be found by comparing.
  const PageMap* page_map() const { return page_map_.get(); }

 private:
  struct Shelf {
    absl::StatusOr<uint64_t> TakeRoom(Bytes pages);

    // Made when it is first needed. Guarded by mu_, as is the next.
    std::shared_ptr<File> file;
    // Offsets by size. Gradients come and go in every step, and the file must not grow for ever.
    std::multimap<Bytes, uint64_t> vacant;
    std::atomic<uint64_t> used = 0;
  };

  const ProcessStamp process_;
  const MappedHomesOptions options_;
  const std::unique_ptr<PageMap> page_map_;
  std::mutex mu_;
  Shelf memory_;
  Shelf disk_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_SHELVES_H_
