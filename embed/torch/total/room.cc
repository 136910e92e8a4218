#include "tidegate/torch/total/room.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "tidegate/torch/errors.h"

namespace tidegate::pytorch::total {
namespace {

// Nothing is loaded more than this many operators ahead.
constexpr uint64_t kHorizon = 512;
constexpr size_t kLargestWindow = size_t{256} << 20;
constexpr uint64_t kClaimsBetweenCounts = 64;

}  // namespace

Room::Room(Swapper& swapper, const Forecast& forecast, std::function<void(Buffer&)> on_tripped)
    : swapper_(swapper), forecast_(forecast), on_tripped_(std::move(on_tripped)) {
  tg_device_info info = {.struct_size = sizeof(info)};
  Check(tg_runtime_device(swapper.runtime(), &info));
  // The CPU's pool grows by huge pages.
  granule_ = swapper.device().is_cpu() ? size_t{2} << 20 : info.granule;
  // What cannot move must not lie scattered among what can, or it would keep every granule mapped.
  Check(
      tg_pool_set_small_limit(swapper.runtime(), -1, std::min(kSmallestMovable - 1, granule_ / 2)));
}

void Room::SetLimit(size_t limit, size_t plan_above) {
  limit_ = limit;
  soft_limit_ = limit - std::max(limit / 16, std::min(4 * granule_, limit / 4));
  plan_above_ = plan_above;
  window_ = std::min(limit / 10, kLargestWindow);
  Recount();
}

void Room::BeginPlanning() {
  if (planning_.exchange(true)) return;
  for (const std::shared_ptr<Buffer>& buffer : swapper_.Residents()) List(*buffer);
}

void Room::EndPlanning() {
  planning_ = false;
  last_eviction_ = 0;
  for (const std::shared_ptr<Buffer>& buffer : swapper_.Residents()) {
    Unlist(*buffer);
    const auto storage = buffer->storage ? buffer->storage->lock() : nullptr;
    if (storage) Swapper::Wake(*buffer, *storage);
    // Nothing would notice a write from here on.
    if (buffer->state != Buffer::State::kDead) buffer->state = Buffer::State::kDirty;
  }
}

size_t Room::Evictable() const {
  size_t bytes = 0;
  for (const Buffer* buffer : on_device_) bytes += buffer->size;
  return bytes;
}

void Room::Recount() {
  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  if (tg_pool_stats(swapper_.runtime(), -1, &stats) != TG_OK) return;
  untracked_ = stats.allocated - std::min(stats.allocated, swapper_.ledger().resident());
}

void Room::List(Buffer& buffer) {
  if (!planning_ || buffer.listed || buffer.pins > 0 || !buffer.storage ||
      buffer.size < kSmallestMovable || buffer.state == Buffer::State::kDead)
    return;
  buffer.listed = true;
  if (buffer.block) on_device_.insert(&buffer);
  if (buffer.is_away() && buffer.trail.needed) wanted_.insert(&buffer);
  swapper_.Rest(buffer);
}

void Room::Unlist(Buffer& buffer) {
  if (!std::exchange(buffer.listed, false)) return;
  on_device_.erase(&buffer);
  wanted_.erase(&buffer);
}

template <typename Visit>
void Room::ForEachVictim(Visit visit) const {
  auto upcoming = on_device_.begin();
  for (; upcoming != on_device_.end() && forecast_.IsOverdue((*upcoming)->trail); ++upcoming) {
    if (visit(**upcoming)) return;
  }
  for (auto last = on_device_.end(); last != upcoming;) {
    if (visit(**--last)) return;
  }
}

Buffer* Room::Prepare(const Request& request) {
  Buffer* first = nullptr;
  Buffer* idle = nullptr;
  size_t covered = 0;
  ForEachVictim([&](Buffer& buffer) {
    const bool overdue = forecast_.IsOverdue(buffer.trail);
    if (!overdue && buffer.trail.due < request.spared_until) return true;
    if (request.model != nullptr && buffer.model.get() != request.model) return false;
    // Beyond the request, one that is needed soon is not worth a store or an early eviction.
    const bool is_far = overdue || buffer.trail.due > forecast_.cursor() + kHorizon / 4;
    if (covered >= request.bytes && !is_far) return true;
    if (buffer.state == Buffer::State::kDirty) {
      stores_fail_ = stores_fail_ || !swapper_.Store(buffer);
      if (stores_fail_) return false;
    }
    if (first == nullptr) first = &buffer;
    if (idle == nullptr && Swapper::IsIdle(buffer)) idle = &buffer;
    covered += buffer.size;
    return covered >= request.bytes + (idle != nullptr ? 0 : window_);
  });
  return idle != nullptr || request.spared_until != 0 ? idle : first;
}

bool Room::EvictOne(const Request& request) {
  Buffer* const victim = Prepare(request);
  if (victim == nullptr) return false;
  last_eviction_ = forecast_.step();
  // If its store has failed, the next victim is one that needs none.
  stores_fail_ = !Evict(*victim) || stores_fail_;
  return true;
}

bool Room::Evict(Buffer& buffer) {
  using enum Buffer::State;
  const std::shared_ptr<Buffer> alive = buffer.shared_from_this();
  if (!buffer.block) return true;
  if (buffer.state == kDirty && !swapper_.Store(buffer)) return false;
  const uint64_t copies = buffer.copies;
  const bool was_stored = !buffer.is_away();
  // A load that has failed loses nothing.
  const bool copied = swapper_.Await(buffer, buffer.block.stream);
  if (buffer.copies != copies || !buffer.listed || !buffer.block) return true;
  if (was_stored && buffer.state != kClean) return copied;
  if (Swapper::IsTripped(buffer)) {
    on_tripped_(buffer);
    return true;
  }
  Unlist(buffer);
  buffer.loaded_in_vain = buffer.state == kLoading;
  buffer.trail.has_left = true;
  if (swapper_.Drop(buffer)) List(buffer);
  return true;
}

bool Room::MakeRoom(size_t size, const Model* model, uint64_t spared_until) {
  while (model != nullptr && model->resident + size > model->budget) {
    if (!EvictOne({model->resident + size - model->budget, model, spared_until})) return false;
  }
  while (used() + size > soft_limit_) {
    if (!EvictOne({used() + size - soft_limit_, nullptr, spared_until})) return false;
  }
  return true;
}

Block Room::Claim(size_t size, tg_stream stream, Model* model) {
  if (++claims_ % kClaimsBetweenCounts == 0) Recount();
  if (size > limit_) return {};
  if (used() + size > plan_above_ || (model != nullptr && model->resident + size > model->budget))
    BeginPlanning();
  stores_fail_ = false;
  MakeRoom(size, model, 0);
  while (model == nullptr || model->resident + size <= model->budget) {
    if (const Block block = swapper_.TryAllocate(size, stream)) return block;
    if (limit_ == kNoLimit && !planning_) break;
    BeginPlanning();
    Recount();
    if (!EvictOne({.bytes = granule_})) break;
  }
  TORCH_CHECK(!stores_fail_, "Tidegate: ", swapper_.store_error());
  return {};
}

bool Room::ShrinkTo(size_t bytes, Model* model) {
  Recount();
  stores_fail_ = false;
  const auto excess = [&] {
    const size_t present = model != nullptr ? model->resident : used();
    return present - std::min(present, bytes);
  };
  if (excess() > 0) BeginPlanning();
  while (excess() > 0 && EvictOne({excess(), model})) {
  }
  if (excess() > 0 && stores_fail_) failed_status = TG_UNAVAILABLE;
  TORCH_CHECK(excess() == 0 || !stores_fail_, "Tidegate: ", swapper_.store_error());
  return excess() == 0;
}

void Room::LookAhead() {
  if (is_short() && spare() < window_) {
    Prepare({.bytes = window_ - spare(), .spared_until = forecast_.cursor() + kHorizon / 4});
  }
  size_t ahead = 0;
  const uint64_t cursor = forecast_.cursor();
  for (auto next = wanted_.lower_bound(cursor - std::min(cursor, Forecast::kSoon));
       next != wanted_.end() && (*next)->trail.due <= cursor + kHorizon && ahead < window_;) {
    Buffer& buffer = **next++;
    if (buffer.loaded_in_vain && buffer.trail.due > cursor + Forecast::kSoon) continue;
    if (forecast_.IsGuess(buffer.trail)) continue;
    ahead += buffer.size;
    if (buffer.block) continue;
    // Making room changes the lists, and may let the buffer die.
    const std::shared_ptr<Buffer> alive = buffer.shared_from_this();
    if (!LoadAhead(buffer)) return;
    next = wanted_.upper_bound(&buffer);
  }
}

bool Room::LoadAhead(Buffer& buffer) {
  const uint64_t spared_until = buffer.trail.due + Forecast::kSoon;
  if (!MakeRoom(buffer.size, buffer.model.get(), spared_until)) return false;
  if (!buffer.listed || buffer.block) return true;
  tg_stream stream = swapper_.supply().CurrentStream();
  Block block = swapper_.TryAllocate(buffer.size, stream);
  // There are enough free bytes, but they are in pieces.
  while (!block && EvictOne({granule_, nullptr, spared_until})) {
    if (!buffer.listed || buffer.block) return true;
    block = swapper_.TryAllocate(buffer.size, stream);
  }
  Unlist(buffer);
  try {
    if (block) swapper_.Give(buffer, block, /*load=*/true);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): its operator will meet the error.
  }
  if (!buffer.block) {
    // Trying again at every operator would be slow.
    buffer.trail.needed = !std::exchange(buffer.loaded_in_vain, true);
  }
  List(buffer);
  return static_cast<bool>(buffer.block);
}

}  // namespace tidegate::pytorch::total
