#include "tidegate/offload/internal/host/home_mapper.h"

#include <algorithm>
#include <limits>
#include <optional>

#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// Each new chunk of the store is twice as large as the last, up to 256 MiB.
constexpr Bytes kFirstChunk = 4_MiB;
constexpr size_t kMostDoublings = 6;

// A checkpoint is mapped in windows that start at multiples of a stride, and overlap by a quarter
// of it. Tensors that share a page must not share it in the address space: a write to one would
// show as a write to both, and neither could move alone. So a window is mapped as often as it takes
// to keep them apart, which is two or three times unless they are tiny. Crowds of tiny tensors go
// to narrow windows, which take less of the address space.
constexpr Bytes kWideStride = 64_MiB;
constexpr Bytes kNarrowStride = 1_MiB;
constexpr size_t kMostWideCopies = 4;
constexpr size_t kAnyNumber = std::numeric_limits<size_t>::max();

constexpr Bytes Overlap(Bytes stride) { return stride / 4; }

}  // namespace

std::shared_ptr<Chunk::Slot> HomeMapper::ChunkList::Find(
    absl::FunctionRef<std::shared_ptr<Chunk::Slot>(Chunk&)> take) {
  for (size_t tried = 0; tried < chunks_.size(); ++tried) {
    const size_t index = (last_used_ + tried) % chunks_.size();
    const std::shared_ptr<Chunk> chunk = chunks_[index].lock();
    if (std::shared_ptr<Chunk::Slot> slot = chunk == nullptr ? nullptr : take(*chunk)) {
      last_used_ = index;
      return slot;
    }
  }
  std::erase_if(chunks_, [](const std::weak_ptr<Chunk>& chunk) { return chunk.expired(); });
  return nullptr;
}

void HomeMapper::ChunkList::Add(const std::shared_ptr<Chunk>& chunk) {
  last_used_ = chunks_.size();
  chunks_.push_back(chunk);
}

HomeMapper::HomeMapper(std::shared_ptr<HostStore> store, bool compare, const WarningSink& warn)
    : store_(std::move(store)),
      compare_(compare || PageMap::Open() == nullptr),
      in_memory_(std::make_shared<Quota>(Bytes::Unlimited(), store_->memory())),
      on_disk_(std::make_shared<Quota>(Bytes::Unlimited())) {
  if (compare_ == compare || !warn) return;
  warn(
      "/proc/self/pagemap cannot be read, so each pass reads all weights once more to find out "
      "whether they were changed");
}

Bytes HomeMapper::used(Tier tier) const {
  if (store_->CheckProcess().ok()) store_->Reclaim();
  return (tier == Tier::kMemory ? in_memory_ : on_disk_)->used();
}

HomeMapper::Space HomeMapper::Reserve(Bytes size, TierChoice choice) {
  store_->Reclaim();
  if (choice == TierChoice::kMemory) return {Tier::kMemory, in_memory_->ForceCharge(size)};
  if (choice == TierChoice::kMemoryIfRoom) {
    if (std::optional<Quota::Charge> charge = in_memory_->TryCharge(size))
      return {Tier::kMemory, *std::move(charge)};
  }
  return {Tier::kDisk, on_disk_->ForceCharge(size)};
}

absl::StatusOr<std::shared_ptr<Chunk::Slot>> HomeMapper::NewSlot(Bytes size, Tier tier,
                                                                 Mapping::Mode mode) {
  const MutexLock lock(mu_);
  ChunkList& chunks = store_chunks_[{tier, mode}];
  if (auto slot = chunks.Find([size](Chunk& chunk) { return chunk.Take(size); })) return slot;
  const Bytes chunk_size = kFirstChunk * (uint64_t{1} << std::min(chunks.size(), kMostDoublings));
  // Sizes tend to repeat, so a whole multiple of this one leaves the smallest gap in the file.
  TG_ASSIGN_OR_RETURN(auto mapping, Mapping::Reserve(std::max(size, chunk_size / size * size)));
  const std::shared_ptr<Chunk> chunk = NewChunk(std::move(mapping));
  chunks.Add(chunk);
  return chunk->Take(size);
}

absl::StatusOr<std::shared_ptr<Chunk::Slot>> HomeMapper::SlotInFile(const File& file,
                                                                    Interval pages) {
  const MutexLock lock(mu_);
  const Bytes size(pages.size);
  if (size > Overlap(kWideStride)) {
    TG_ASSIGN_OR_RETURN(auto mapping,
                        Mapping::Of(file, pages.start, size, Mapping::Mode::kPrivate));
    return NewChunk(std::move(mapping))->TakeOriginal({0, pages.size});
  }
  const bool fits_narrow = size <= Overlap(kNarrowStride);
  TG_ASSIGN_OR_RETURN(
      std::shared_ptr<Chunk::Slot> slot,
      SlotInWindow(file, pages, kWideStride, fits_narrow ? kMostWideCopies : kAnyNumber));
  if (slot != nullptr) return slot;
  return SlotInWindow(file, pages, kNarrowStride, kAnyNumber);
}

absl::StatusOr<std::shared_ptr<Chunk::Slot>> HomeMapper::SlotInWindow(const File& file,
                                                                      Interval pages, Bytes stride,
                                                                      size_t most_chunks) {
  const FileInfo& info = file.info();
  const Bytes start = RoundDown(Bytes(pages.start), stride);
  const Bytes size = std::min(stride + Overlap(stride), RoundUp(info.size, Mapping::kPage) - start);
  const Interval inside = {pages.start - start.count(), pages.size};
  ChunkList& chunks = file_chunks_[{info.path, info.inode, info.modified_ns, info.size,
                                    start.count(), stride.count()}];
  std::shared_ptr<Chunk::Slot> slot =
      chunks.Find([inside](Chunk& chunk) { return chunk.TakeOriginal(inside); });
  if (slot != nullptr || chunks.size() >= most_chunks) return slot;
  TG_ASSIGN_OR_RETURN(auto mapping,
                      Mapping::Of(file, start.count(), size, Mapping::Mode::kPrivate));
  const std::shared_ptr<Chunk> chunk = NewChunk(std::move(mapping));
  chunks.Add(chunk);
  return chunk->TakeOriginal(inside);
}

std::shared_ptr<Chunk> HomeMapper::NewChunk(std::unique_ptr<Mapping> mapping) {
  std::shared_ptr<const PageMap> page_map = page_map_.lock();
  if (page_map == nullptr && !compare_) page_map_ = page_map = PageMap::Open();
  return std::make_shared<Chunk>(std::move(mapping), std::move(page_map));
}

}  // namespace tidegate::internal
