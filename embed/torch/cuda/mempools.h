// One GPU's memory that is kept apart from the ordinary pool: that of graphs, of MemPools, and of
// external streams. Thread-safe.
//
// PyTorch names neither the streams that join a capture nor those that launch a graph, and an
// external stream may be gone at any time. So each stream of each mempool gets private pools,
// which touch no stream. As under PyTorch's own allocator, what it frees serves that stream again
// at once, and others only after the mempool is dead and the device has been synchronised.
//
// PyTorch's allocator is told of every mempool too, and counts its references.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_MEMPOOLS_H_
#define TIDEGATE_EMBED_TORCH_CUDA_MEMPOOLS_H_

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <thread>
#include <unordered_map>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/cuda/types.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pools.h"

namespace tidegate::pytorch {

class Mempools {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  struct Block {
    MempoolId pool;
    tg_block block;
    const Tag* tag = nullptr;
  };

  explicit Mempools(tg_runtime* runtime) : runtime_(runtime) {}

  // --- The life of a mempool

  bool Knows(MempoolId id);
  // Registers a mempool. If `native` is true, PyTorch's own allocator serves it.
  void Add(MempoolId id, bool native);
  bool IsOurs(MempoolId id);
  void SetUseOnOom(MempoolId id, bool use);
  // Marks a mempool as dead, when its last reference is gone.
  void Retire(MempoolId id);
  // Whether Release() has anything to give back.
  bool HasReleasable();
  // Gives the free memory of external streams and dead mempools to the ordinary pool, after calling
  // `synchronize` to wait for the whole device. That would break a capture, so during one it does
  // nothing and returns false.
  bool Release(const std::function<void()>& synchronize);

  // --- Routes. From Begin() to End(), what is asked for on a stream that passes the filter is the
  // mempool's.

  // `stream` is the calling thread's, which is being captured, or about to be, or neither.
  void Begin(MempoolId id, Filter filter, cudaStream_t stream, bool about_to_capture);
  void End(MempoolId id);
  // A capture lasts as long as its stream says, because PyTorch ends a route early for a
  // conditional node, and never if the capture fails. Returns whether the last has now ended.
  bool DropEndedCaptures();
  // Whether there is a route or a capture.
  bool active();
  bool capturing();
  // Returns the mempool that serves allocations on `stream`, or nothing for the ordinary pool.
  std::optional<MempoolId> Route(TorchStream stream);

  // --- Memory

  // `tag` is null for untagged memory.
  tg_status Allocate(MempoolId id, const Tag* tag, cudaStream_t stream, size_t size,
                     void** address);
  // Allocates from a mempool that has use_on_oom set, as a last resort. Returns null if none has
  // room.
  void* Borrow(cudaStream_t stream, size_t size);
  void AllocateAt(const Block& block);
  // Handles record_stream() for a stream that is being captured. Returns false, having done
  // nothing, for any other stream.
  bool NoteUseInCapture(void* address, cudaStream_t stream);
  // True if the block will be freed when the capture ends, and must not be before.
  bool DeferFree(void* address);

  // Whether a graph that still exists may have the address of the pool's n-th allocation.
  bool MayBeInGraph(uint64_t number);
  // Lists the blocks of all mempools, or of one, with the stream that each belongs to.
  std::vector<Block> Blocks(std::optional<MempoolId> only = std::nullopt);

 private:
  // External streams are kept under the ordinary pool's id.
  static constexpr MempoolId kExternal{0, 0};

  // Selects one of a mempool's private pools. Small blocks get their own, because a private pool's
  // memory cannot be unmapped while a graph lives: a small result that reused a large temporary's
  // block would keep all of that block.
  struct PoolKey {
    PoolKey(const Tag* tag, cudaStream_t stream, size_t size)
        : tag(tag), stream(stream), small(size <= size_t{1} << 20) {}
    friend auto operator<=>(const PoolKey&, const PoolKey&) = default;

    const Tag* tag;
    cudaStream_t stream;
    bool small;
  };

  struct Mempool {
    bool native = false;
    bool dead = false;
    bool use_on_oom = false;
    bool captured = false;
    // How many allocations the pool had made when the last capture into this ended.
    uint64_t captured_at = 0;
    std::map<PoolKey, tg_private_pool*> parts;
  };

  struct RouteEntry {
    MempoolId id;
    Filter filter;
  };

  struct Capture {
    MempoolId id;
    cudaStream_t stream;
    // The thread that is about to begin the capture. It is cleared once the capture is seen to have
    // begun.
    std::optional<std::thread::id> starter;
  };

  bool IsCapturing() const TG_LOCKS_REQUIRED(mu_) { return !captures_.empty(); }
  tg_private_pool* PrivatePoolOf(MempoolId id, PoolKey key) TG_LOCKS_REQUIRED(mu_);
  std::vector<Block> BlocksLocked(std::optional<MempoolId> only) TG_LOCKS_REQUIRED(mu_);

  tg_runtime* const runtime_;

  Mutex mu_;
  std::map<MempoolId, Mempool> pools_ TG_GUARDED_BY(mu_) = {{kExternal, {.dead = true}}};
  std::vector<RouteEntry> routes_ TG_GUARDED_BY(mu_);
  std::vector<Capture> captures_ TG_GUARDED_BY(mu_);
  // The live blocks that a capture may reuse once they are freed, with the one stream that uses
  // each. Any other block may be read by a concurrent branch of the graph, or by its next launch.
  std::unordered_map<void*, cudaStream_t> reusable_ TG_GUARDED_BY(mu_);
  std::vector<void*> deferred_frees_ TG_GUARDED_BY(mu_);
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_MEMPOOLS_H_
