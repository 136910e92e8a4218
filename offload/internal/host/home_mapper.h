// What a MappedHomes stands for: it finds addresses and space in a store for mapped homes.
// Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_MAPPER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_MAPPER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/warning.h"
#include "tidegate/io/file.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/internal/host/chunk.h"
#include "tidegate/offload/internal/host/host_store.h"
#include "tidegate/offload/internal/host/quota.h"

namespace tidegate::internal {

// Which tiers a home may use.
enum class TierChoice : uint8_t { kMemory, kMemoryIfRoom, kDisk };

class HomeMapper {
 public:
  struct Space {
    Tier tier;
    Quota::Charge charge;
  };

  // With `compare`, writes are found without the kernel's page map.
  HomeMapper(std::shared_ptr<HostStore> store, bool compare, const WarningSink& warn);

  const std::shared_ptr<HostStore>& store() const { return store_; }
  // What the mapped homes hold, together with the old contents that forked children still see.
  Bytes used(Tier tier) const;

  // Chooses a tier, and counts `size` bytes there.
  Space Reserve(Bytes size, TierChoice choice);

  // Addresses for a home that will start in this tier and mode. `size` is whole pages.
  absl::StatusOr<std::shared_ptr<Chunk::Slot>> NewSlot(Bytes size, Tier tier, Mapping::Mode mode);
  // Addresses that show these whole pages of the file, privately.
  absl::StatusOr<std::shared_ptr<Chunk::Slot>> SlotInFile(const File& file, Interval pages);

 private:
  // Chunks that can stand in for each other. A chunk is unmapped with its last slot.
  class ChunkList {
   public:
    // The first slot that `take` gets, or null. It starts with the chunk that gave the last one.
    std::shared_ptr<Chunk::Slot> Find(absl::FunctionRef<std::shared_ptr<Chunk::Slot>(Chunk&)> take);
    void Add(const std::shared_ptr<Chunk>& chunk);
    size_t size() const { return chunks_.size(); }

   private:
    std::vector<std::weak_ptr<Chunk>> chunks_;
    size_t last_used_ = 0;
  };

  // A version of a file (path, inode, time and size), and a window's start and stride.
  using Window = std::tuple<std::string, uint64_t, int64_t, Bytes, uint64_t, uint64_t>;

  // Null if `pages` are taken in each chunk of the window, and there are `most_chunks` of those.
  absl::StatusOr<std::shared_ptr<Chunk::Slot>> SlotInWindow(const File& file, Interval pages,
                                                            Bytes stride, size_t most_chunks)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::shared_ptr<Chunk> NewChunk(std::unique_ptr<Mapping> mapping)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<HostStore> store_;
  const bool compare_;
  const std::shared_ptr<Quota> in_memory_;
  const std::shared_ptr<Quota> on_disk_;

  Mutex mu_;
  std::map<std::pair<Tier, Mapping::Mode>, ChunkList> store_chunks_ ABSL_GUARDED_BY(mu_);
  std::map<Window, ChunkList> file_chunks_ ABSL_GUARDED_BY(mu_);
  // The chunks own it, so a mapper with no homes holds no descriptor.
  std::weak_ptr<const PageMap> page_map_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_MAPPER_H_
