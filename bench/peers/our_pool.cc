#include "tidegate/bench/peers/our_pool.h"

#include <vector>

#include "tidegate/bench/peers/must.h"
#include "tidegate/device/cuda/cuda_backend.h"
#include "tidegate/memory/pool.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::peers {
namespace {

class OurPool final : public Contestant {
 public:
  explicit OurPool(const Setup& setup)
      : sync_(SyncManager::Create(Must(OpenCudaBackend({.library = setup.driver})))),
        pool_(Must(Pool::Create(
            sync_, setup.budget.has_value() ? Budget(Bytes(*setup.budget)) : Budget()))),
        allocations_(setup.slots) {
    while (streams_.size() < setup.streams) streams_.push_back(Must(sync_->NewStream("work")));
  }

  void* Allocate(const Block& block) override {
    const absl::StatusOr<Allocation> allocation =
        pool_.Allocate(Bytes(block.size), streams_[block.stream]);
    if (allocation.ok()) [[likely]]
      return (allocations_[block.slot] = *allocation).data();
    if (!absl::IsResourceExhausted(allocation.status())) Must(allocation.status());
    return nullptr;
  }

  void Share(const Block& block, uint16_t stream) override {
    // Use() alone would not wait for the work that fills the block, as the peers are made to.
    Must(sync_->Wait(streams_[stream], sync_->Mark(streams_[block.stream])));
    Must(pool_.Use(allocations_[block.slot], streams_[stream]));
  }

  void Free(const Block& block) override { Must(pool_.Free(allocations_[block.slot])); }

  void* NativeStream(uint16_t stream) override { return streams_[stream].native(); }
  std::optional<size_t> PeakReserved() override { return pool_.stats().peak_reserved.count(); }

 private:
  std::shared_ptr<SyncManager> sync_;
  Pool pool_;
  std::vector<Stream> streams_;
  std::vector<Allocation> allocations_;
};

}  // namespace

std::unique_ptr<Contestant> NewOurPool(const Setup& setup) {
  return std::make_unique<OurPool>(setup);
}

}  // namespace tidegate::peers
