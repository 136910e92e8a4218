#include "tidegate/torch/cuda/mempools.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "tidegate/torch/cuda/blocks.h"

namespace tidegate::pytorch {
namespace {

// Work that was queued on a stream which is now capturing cannot be seen to finish, so a capture
// must not wait long for pending frees.
constexpr double kSecondsToWaitInCapture = 2;

}  // namespace

bool Mempools::Knows(MempoolId id) {
  const MutexLock lock(mu_);
  const auto known = pools_.find(id);
  return known != pools_.end() && !known->second.dead;
}

void Mempools::Add(MempoolId id, bool native) {
  const MutexLock lock(mu_);
  Mempool& pool = pools_[id];
  // One that is revived before it was released keeps its memory.
  pool.native = native && pool.parts.empty();
  pool.dead = false;
}

bool Mempools::IsOurs(MempoolId id) {
  const MutexLock lock(mu_);
  const auto known = pools_.find(id);
  return known != pools_.end() && !known->second.native;
}

void Mempools::SetUseOnOom(MempoolId id, bool use) {
  const MutexLock lock(mu_);
  if (const auto known = pools_.find(id); known != pools_.end()) known->second.use_on_oom = use;
}

void Mempools::Retire(MempoolId id) {
  const MutexLock lock(mu_);
  const auto known = pools_.find(id);
  if (known == pools_.end()) return;
  known->second.dead = true;
  if (known->second.parts.empty()) pools_.erase(known);
}

bool Mempools::HasReleasable() {
  const MutexLock lock(mu_);
  return std::ranges::any_of(pools_ | std::views::values,
                             [](const Mempool& pool) { return pool.dead && !pool.parts.empty(); });
}

bool Mempools::Release(const std::function<void()>& synchronize) {
  const MutexLock lock(mu_);
  if (IsCapturing()) return false;
  synchronize();
  for (auto& [id, pool] : pools_) {
    if (!pool.dead) continue;
    std::erase_if(pool.parts, [](const auto& entry) {
      if (tg_private_pool_close(entry.second) == TG_OK) return true;
      // Some of its tensors are still alive.
      Check(tg_private_pool_release(entry.second));
      return false;
    });
  }
  std::erase_if(pools_, [](const auto& entry) {
    return entry.first != kExternal && entry.second.dead && entry.second.parts.empty();
  });
  return true;
}

void Mempools::Begin(MempoolId id, Filter filter, cudaStream_t stream, bool about_to_capture) {
  const MutexLock lock(mu_);
  routes_.push_back({id, std::move(filter)});
  if (!about_to_capture && !IsBeingCaptured(stream)) return;
  pools_[id].captured = true;
  if (std::ranges::find(captures_, id, &Capture::id) != captures_.end()) return;
  captures_.push_back({id, stream, std::this_thread::get_id()});
  for (const auto& [pool, block, tag] : BlocksLocked(id)) {
    if (block.state == TG_BLOCK_LIVE)
      reusable_.try_emplace(block.address, static_cast<cudaStream_t>(block.stream));
  }
}

void Mempools::End(MempoolId id) {
  const MutexLock lock(mu_);
  if (const auto route = std::ranges::find(routes_, id, &RouteEntry::id); route != routes_.end())
    routes_.erase(route);
  if (const auto pool = pools_.find(id); pool != pools_.end() && pool->second.captured)
    pool->second.captured_at = StatsOf(runtime_).allocations;
}

bool Mempools::DropEndedCaptures() {
  const MutexLock lock(mu_);
  for (Capture& capture : captures_) {
    if (capture.starter == std::this_thread::get_id() || IsBeingCaptured(capture.stream))
      capture.starter.reset();
  }
  const size_t ended = std::erase_if(captures_, [](const Capture& capture) {
    return !capture.starter && !IsBeingCaptured(capture.stream);
  });
  if (ended == 0 || IsCapturing()) return false;
  reusable_.clear();
  for (void* address : std::exchange(deferred_frees_, {})) tg_pool_free_sync(runtime_, address);
  return true;
}

bool Mempools::active() {
  const MutexLock lock(mu_);
  return !routes_.empty() || IsCapturing();
}

bool Mempools::capturing() {
  const MutexLock lock(mu_);
  return IsCapturing();
}

std::optional<MempoolId> Mempools::Route(TorchStream stream) {
  const MutexLock lock(mu_);
  for (const RouteEntry& route : std::views::reverse(routes_)) {
    if (route.filter(stream.handle)) return route.id;
  }
  return stream.external ? std::optional(kExternal) : std::nullopt;
}

tg_private_pool* Mempools::PrivatePoolOf(MempoolId id, PoolKey key) {
  std::map<PoolKey, tg_private_pool*>& parts = pools_[id].parts;
  if (const auto known = parts.find(key); known != parts.end()) return known->second;
  tg_private_pool* pool = nullptr;
  Check(key.tag != nullptr
            ? tg_tag_private_pool_open(runtime_, key.tag->name.c_str(), key.stream, &pool)
            : tg_private_pool_open(runtime_, key.stream, &pool));
  return parts[key] = pool;
}

tg_status Mempools::Allocate(MempoolId id, const Tag* tag, cudaStream_t stream, size_t size,
                             void** address) {
  const MutexLock lock(mu_);
  const tg_status status =
      tg_private_pool_allocate(PrivatePoolOf(id, {tag, stream, size}), size,
                               IsCapturing() ? kSecondsToWaitInCapture : -1, address);
  if (status == TG_OK && IsCapturing()) reusable_[*address] = stream;
  return status;
}

void* Mempools::Borrow(cudaStream_t stream, size_t size) {
  const MutexLock lock(mu_);
  for (const Mempool& pool : pools_ | std::views::values) {
    const auto lender = pool.parts.find({nullptr, stream, size});
    if (!pool.use_on_oom || lender == pool.parts.end()) continue;
    void* address = nullptr;
    if (tg_private_pool_allocate(lender->second, size, 0, &address) == TG_OK) return address;
  }
  return nullptr;
}

void Mempools::AllocateAt(const Block& block) {
  const MutexLock lock(mu_);
  tg_private_pool* const pool = PrivatePoolOf(
      block.pool, {block.tag, static_cast<cudaStream_t>(block.block.stream), block.block.size});
  Check(tg_private_pool_allocate_at(pool, block.block.address, block.block.size));
}

bool Mempools::NoteUseInCapture(void* address, cudaStream_t stream) {
  const MutexLock lock(mu_);
  if (!IsCapturing() || !IsBeingCaptured(stream)) return false;
  const auto known = reusable_.find(address);
  if (known != reusable_.end() && known->second != stream) reusable_.erase(known);
  return true;
}

bool Mempools::DeferFree(void* address) {
  const MutexLock lock(mu_);
  if (!IsCapturing() || reusable_.erase(address) > 0) return false;
  deferred_frees_.push_back(address);
  return true;
}

bool Mempools::MayBeInGraph(uint64_t number) {
  const MutexLock lock(mu_);
  return IsCapturing() ||
         std::ranges::any_of(pools_ | std::views::values, [=](const Mempool& pool) {
           return !pool.dead && number <= pool.captured_at;
         });
}

std::vector<Mempools::Block> Mempools::Blocks(std::optional<MempoolId> only) {
  const MutexLock lock(mu_);
  return BlocksLocked(only);
}

std::vector<Mempools::Block> Mempools::BlocksLocked(std::optional<MempoolId> only) {
  std::vector<Block> blocks;
  for (const auto& [id, pool] : pools_) {
    if (id != only.value_or(id)) continue;
    for (const auto& [key, private_pool] : pool.parts) {
      for (tg_block block : BlocksOf(private_pool)) {
        block.stream = key.stream;
        blocks.push_back({id, block, key.tag});
      }
    }
  }
  return blocks;
}

}  // namespace tidegate::pytorch
