#include "tidegate/bench/peers/our_pool.h"

#include <utility>
#include <vector>

#include "tidegate/bench/peers/must.h"
#include "tidegate/device/cuda/cuda_backend.h"
#include "tidegate/memory/pool.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::peers {
namespace {

class OurPool final : public AllocatorUnderTest {
 public:
  explicit OurPool(const Setup& setup)
      : sync_(SyncManager::Create(Must(OpenCudaBackend()))),
        pool_(Must(Pool::Create(
            sync_, setup.budget.has_value() ? Budget(Bytes(*setup.budget)) : Budget()))),
        allocations_(setup.slots) {
    if (setup.on_default_stream)
      streams_.push_back(Must(sync_->ImportStream(StreamHandle(), Import::kLazy)));
    while (streams_.size() < setup.streams) streams_.push_back(Must(sync_->NewStream("work")));
  }

  ~OurPool() override {
    for (const Allocation& allocation : allocations_) {
      if (allocation.data() != nullptr) Must(pool_.Free(allocation));
    }
  }

  void* Allocate(const Block& block) override {
    const absl::StatusOr<Allocation> allocation =
        pool_.Allocate(Bytes(block.size), streams_[block.stream]);
    if (allocation.ok()) [[likely]]
      return (allocations_[block.slot] = *allocation).data();
    if (!absl::IsResourceExhausted(allocation.status())) Must(allocation.status());
    return nullptr;
  }

  void Order(uint16_t first, uint16_t then) override {
    Must(sync_->Wait(streams_[then], sync_->Mark(streams_[first])));
  }

  void Share(const Block& block, uint16_t stream) override {
    Must(pool_.Use(allocations_[block.slot], streams_[stream]));
  }

  void Free(const Block& block) override {
    Must(pool_.Free(std::exchange(allocations_[block.slot], {})));
  }

  void* NativeStream(uint16_t stream) override { return streams_[stream].native(); }
  std::optional<size_t> PeakReserved() override { return pool_.stats().peak_reserved.count(); }

 private:
  std::shared_ptr<SyncManager> sync_;
  Pool pool_;
  std::vector<Stream> streams_;
  std::vector<Allocation> allocations_;
};

}  // namespace

std::unique_ptr<AllocatorUnderTest> NewOurPool(const Setup& setup) {
  return std::make_unique<OurPool>(setup);
}

}  // namespace tidegate::peers
