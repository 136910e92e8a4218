// Decides what leaves the device and what comes back, so that the buffers stay within a limit.
//
// What is due last leaves first. Its store begins well before its room is needed, and loads run
// ahead of the forecast, so that compute seldom waits. None of that costs anything until the
// buffers first come near the limit. Every call needs the total's lock, and may release it.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_ROOM_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_ROOM_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <set>

#include "tidegate/torch/total/buffer.h"
#include "tidegate/torch/total/forecast.h"
#include "tidegate/torch/total/swapper.h"

namespace tidegate::pytorch::total {

class Room {
 public:
  // `on_tripped` gets a buffer whose address someone has taken, and must pin it.
  Room(Swapper& swapper, const Forecast& forecast, std::function<void(Buffer&)> on_tripped);

  size_t limit() const { return limit_; }
  size_t granule() const { return granule_; }
  // Planning begins once more than `plan_above` bytes are in use.
  void SetLimit(size_t limit, size_t plan_above);
  bool planning() const { return planning_; }
  void BeginPlanning();
  // REQUIRES: nothing is away.
  void EndPlanning();
  // Whether anything has had to leave in this step or the last.
  bool is_short() const { return last_eviction_ != 0 && last_eviction_ + 1 >= forecast_.step(); }
  // About what the pool has handed out, and what it can before something has to leave.
  size_t used() const { return swapper_.ledger().resident() + untracked_; }
  size_t spare() const { return soft_limit_ - std::min(soft_limit_, used()); }
  // Of that, what could be evicted now.
  size_t Evictable() const;
  // Reads how much the pool holds that is no buffer.
  void Recount();

  // A buffer that nothing pins is listed, and only then can it move. Take it off the list before
  // changing when it is due.
  void List(Buffer& buffer);
  void Unlist(Buffer& buffer);

  // Evicts until the pool has a block, and until `model`, if any, has room for it. The block is
  // empty if there is nothing more to evict. It throws if that is because the disk is full.
  Block Claim(size_t size, tg_stream stream, Model* model);
  // Evicts until no more than `bytes` are in use, or with a model until no more of its weights are.
  bool ShrinkTo(size_t bytes, Model* model);
  // Evicts a listed buffer, unless someone takes it or its address meanwhile. Returns false if it
  // could not be stored.
  bool Evict(Buffer& buffer);
  // Begins the stores and loads that are due.
  void LookAhead();

 private:
  struct ByDue {
    using is_transparent = void;
    static std::pair<uint64_t, uint64_t> KeyOf(const Buffer* b) { return {b->trail.due, b->id}; }
    static std::pair<uint64_t, uint64_t> KeyOf(uint64_t due) { return {due, 0}; }
    bool operator()(const auto& a, const auto& b) const { return KeyOf(a) < KeyOf(b); }
  };

  struct Request {
    // How much is to be freed in all.
    size_t bytes = 0;
    // If not null, only its weights help.
    const Model* model = nullptr;
    // For a load that runs ahead: nothing that is due before this may leave, and nobody waits.
    uint64_t spared_until = 0;
  };

  // Calls `visit` with the buffers on the device, in the order in which they are to leave, until it
  // returns true.
  template <typename Visit>
  void ForEachVictim(Visit visit) const;
  // Begins to store the buffers that are to leave next, and returns the best to evict, or null.
  Buffer* Prepare(const Request& request);
  bool EvictOne(const Request& request);
  bool MakeRoom(size_t size, const Model* model, uint64_t spared_until);
  // Returns false if there is no room for it without waiting.
  bool LoadAhead(Buffer& buffer);

  Swapper& swapper_;
  const Forecast& forecast_;
  const std::function<void(Buffer&)> on_tripped_;
  size_t granule_ = 0;

  std::atomic<size_t> limit_ = kNoLimit;
  // A little less than the limit, so that the pool usually has a hole of the right size, and need
  // not unmap memory here to map it there.
  size_t soft_limit_ = kNoLimit;
  size_t plan_above_ = kNoLimit;
  // How much is loaded ahead, and how much is stored ahead.
  size_t window_ = 0;
  size_t untracked_ = 0;
  uint64_t claims_ = 0;

  std::atomic<bool> planning_ = false;
  // The step in which something last had to leave.
  uint64_t last_eviction_ = 0;
  // Set when a store fails. No other is tried until the next claim.
  bool stores_fail_ = false;

  std::set<Buffer*, ByDue> on_device_;
  // Those that are away or loading, and whose next use needs them.
  std::set<Buffer*, ByDue> wanted_;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_ROOM_H_
