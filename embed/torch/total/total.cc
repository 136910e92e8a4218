#include "tidegate/torch/total/total.h"

#include <c10/core/GradMode.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/total/deferred_work.h"
#include "tidegate/torch/total/home_trimmer.h"
#include "tidegate/torch/total/operation.h"
#include "tidegate/torch/total/phase.h"
#include "tidegate/torch/total/refusals.h"

namespace tidegate::pytorch::total {
namespace {

using State = Buffer::State;

// The CPU's comes first.
std::array<std::atomic<Total*>, 1 + std::numeric_limits<c10::DeviceIndex>::max()> totals;

std::atomic<Total*>& PlaceOf(c10::Device device) {
  return totals[device.is_cpu() ? 0 : 1 + device.index()];
}

std::atomic<bool> in_child = false;

// A child's tensors are ordinary ones, over what their blocks and homes held at the fork.
void ForgetTotalsInChild() {
  in_child = true;
  for (std::atomic<Total*>& place : totals) {
    if (Total* const total = place.exchange(nullptr))
      total->swapper().supply().SetOverseer(nullptr);
  }
}

// The budget that the pool would have without a total. That is `earlier` while the pool has the
// total's `limit`. Any other budget has been set since, as by a memory fraction.
size_t AllocatorsBudget(tg_runtime* runtime, size_t limit, size_t earlier) {
  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  if (tg_pool_stats(runtime, -1, &stats) != TG_OK) return earlier;
  return stats.budget == limit ? earlier : stats.budget;
}

}  // namespace

Total::Total(c10::Device device, Supply& supply, tg_runtime* runtime)
    : swapper_({device, &supply, runtime, OnDeathAway}, lock_),
      room_(swapper_, forecast_, [this](Buffer& buffer) { OnTripped(buffer); }),
      holds_(room_, swapper_, lock_) {}

Total* Total::Of(c10::Device device) {
  if (!device.is_cpu() && !(device.is_cuda() && device.has_index())) return nullptr;
  return PlaceOf(device).load(std::memory_order_acquire);
}

Total& Total::Open(c10::Device device, Supply& supply, tg_runtime* runtime) {
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, ForgetTotalsInChild);
  if (PlaceOf(device) == nullptr) {
    PlaceOf(device) = new Total(device, supply, runtime);
    supply.SetOverseer(PlaceOf(device));
    any_ = true;
  }
  return *PlaceOf(device);
}

bool Total::any_inherited() { return in_child; }

bool Total::is_inherited() const { return PlaceOf(swapper_.device()) != this; }

// --- The allocator's calls

void* Total::Allocate(size_t size, tg_stream stream) {
  if (size < kSmallestMovable) {
    if (void* const block = swapper_.supply().TryAllocateBlock(size, stream)) return block;
  }
  const std::scoped_lock lock(lock_);
  const Block block = Claim(size, stream, nullptr);
  if (block && size >= kSmallestMovable) {
    swapper_.Add(block, size, KindOfNewBuffers());
    Operation::NoteAllocation(static_cast<ptrdiff_t>(size));
  }
  return block.data;
}

Block Total::Claim(size_t size, tg_stream stream, Model* model) {
  // An operator's own helper threads wait here for it in vain, so this cannot be long.
  constexpr std::chrono::seconds kPatience(5);
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (true) {
    if (const Block block = room_.Claim(size, stream, model)) return block;
    if (size > room_.limit() || !room_.planning()) return {};
    if (holds_.EndOne()) continue;
    // Other threads' operators will let go of their buffers, unless those wait too.
    const int own = Operation::current() != nullptr ? 1 : 0;
    if (running_ - starved_ <= own || std::chrono::steady_clock::now() > deadline) return {};
    starved_ += own;
    lock_.ReleasedFor([] {
      const WithoutTheGil released;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    });
    starved_ -= own;
  }
}

void* Total::Release(void* address) {
  const std::scoped_lock lock(lock_);
  const std::shared_ptr<Buffer> buffer = swapper_.TakeAddress(address);
  if (buffer == nullptr) return address;
  if (!buffer->storage) Operation::NoteAllocation(-static_cast<ptrdiff_t>(buffer->size));
  return Bury(*buffer);
}

void Total::OnDeathAway(void* context) {
  Total* const total = PlaceOf(Swapper::DeviceOfContext(context));
  // In a forked child the buffer is the parent's.
  if (total == nullptr || !total->swapper_.OwnsContext(context)) return;
  const std::scoped_lock lock(total->lock_);
  if (void* const block = total->Bury(*total->swapper_.TakeContext(context)))
    total->swapper_.supply().FreeBlock(block);
}

void* Total::Bury(Buffer& buffer) {
  room_.Unlist(buffer);
  forecast_.NoteDeath(buffer.trail);
  return swapper_.Retire(buffer);
}

std::string Total::Explain(size_t size) { return ExplainTotal(*this, size); }

// --- Settings

void Total::SetLimit(size_t limit, size_t plan_above, size_t outside) {
  const std::scoped_lock lock(lock_);
  budget_after_ = AllocatorsBudget(swapper_.runtime(), room_.limit(), budget_after_);
  room_.ShrinkTo(limit, nullptr);
  tg_status status = TG_OK;
  // The buffers may lie in more granules than they fill.
  while ((status = tg_pool_set_budget(swapper_.runtime(), -1, limit)) == TG_OUT_OF_MEMORY) {
    room_.BeginPlanning();
    if (room_.Evictable() == 0) break;
    room_.ShrinkTo(room_.used() - std::min(room_.Evictable(), room_.granule()), nullptr);
  }
  Check(status);
  room_.SetLimit(limit, plan_above);
  outside_ = outside;
}

void Total::SetSpace(std::shared_ptr<tg_swap> space, size_t cache_limit) {
  const std::scoped_lock lock(lock_);
  swapper_.SetSpace(std::move(space), cache_limit);
}

void Total::Join(size_t budget_after) {
  const std::scoped_lock lock(lock_);
  if (members_++ > 0) return;
  budget_after_ = budget_after;
  swapper_.ledger().Reset();
  misses_ = largest_operator_ = 0;
  recomputes_ = false;
}

void Total::Leave() {
  const std::scoped_lock lock(lock_);
  if (--members_ > 0) return;
  budget_after_ = AllocatorsBudget(swapper_.runtime(), room_.limit(), budget_after_);
  tg_pool_set_budget(swapper_.runtime(), -1, budget_after_);
  room_.SetLimit(kNoLimit, kNoLimit);
}

int Total::members() {
  const std::scoped_lock lock(lock_);
  return members_;
}

void Total::Dissolve() {
  DeferredWork::RunAll(*this);
  const std::scoped_lock lock(lock_);
  if (members_ > 0) return;
  for (const std::shared_ptr<Buffer>& buffer : swapper_.Absentees()) {
    const auto storage = buffer->storage ? buffer->storage->lock() : nullptr;
    if (!storage) continue;
    Operation operation("remove()", /*op=*/0);
    operation.Add(*storage, Access::kRead);
    operation.Begin();
  }
  if (!swapper_.Absentees().empty()) return;
  for (const std::shared_ptr<Buffer>& buffer : swapper_.Residents())
    swapper_.LeaveHomeForGood(*buffer);
  room_.EndPlanning();
  tg_swap_trim(swapper_.space().get());
}

Total::Figures Total::figures() {
  const std::scoped_lock lock(lock_);
  room_.Recount();
  const Ledger& ledger = swapper_.ledger();
  const size_t untracked = room_.used() - ledger.resident();
  const size_t margin = untracked + 4 * room_.granule();
  return {.kinds = ledger.kinds(),
          .untracked = untracked,
          .resident_total = (ledger.peak_bytes() + margin) / 30 * 32,
          .smallest_total = largest_operator_ + margin + 2 * room_.granule(),
          .misses = misses_,
          .recomputes = recomputes_ ? 1U : 0U};
}

// --- Work

std::shared_ptr<Buffer> Total::Find(c10::StorageImpl& storage) {
  return swapper_.Find(storage, /*attach=*/true);
}

void Total::Pin(std::span<const Operand> operands, Moment moment, PinnedBuffers& pinned) {
  const std::scoped_lock lock(lock_);
  // A kernel's temporaries are known by their addresses, and so must not move.
  const bool attach = Operation::MayAttach();
  for (size_t i = 0; i < operands.size() && !deferred_.empty(); ++i) {
    const std::shared_ptr<Buffer> buffer = swapper_.Find(*operands[i].storage, attach);
    if (buffer != nullptr) DeferredWork::RunFor(*buffer, *this);
  }
  const size_t first = pinned.size();
  c10::SmallVector<c10::StorageImpl*, 6> storages;
  for (const auto& [storage, access] : operands) {
    std::shared_ptr<Buffer> buffer = swapper_.Find(*storage, attach);
    if (buffer == nullptr) continue;
    room_.Unlist(*buffer);
    ++buffer->pins;
    PinnedBuffer one = {std::move(buffer), access};
    if (access == Access::kUndeclared)
      one.access = one.buffer->model != nullptr ? Access::kRead : Access::kWrite;
    one.at_home = access != Access::kNone && !one.buffer->block && holds_.IsLentAtHome(*one.buffer);
    if (one.access == Access::kWrite || one.access == Access::kOverwrite) ++one.buffer->writes;
    if (one.at_home) {
      ++one.buffer->pins_at_home;
      Swapper::Wake(*one.buffer, *storage);
    }
    pinned.push_back(std::move(one));
    storages.push_back(storage);
  }
  const std::span<PinnedBuffer> added = std::span(pinned.begin(), pinned.end()).subspan(first);
  if (moment.op != 0) {
    holds_.Tick();
    if (room_.planning()) Predict(added, moment);
  }
  if (added.empty()) return;

  tg_stream stream = swapper_.supply().CurrentStream();
  if (swapper_.supply().IsCapturing()) {
    for (const PinnedBuffer& one : added) {
      TORCH_CHECK(!one.buffer->is_away(),
                  "Tidegate: a CUDA graph cannot capture a tensor that has "
                  "left the device. Raise total_budget, or do without the graph");
    }
    for (size_t i = 0; i < added.size(); ++i) {
      Swapper::Wake(*added[i].buffer, *storages[i]);
      holds_.Lend(*added[i].buffer, LoanTerm::kForever);
    }
    return;
  }
  bool waits = false;
  for (PinnedBuffer& one : added) {
    if (one.access == Access::kNone || one.at_home) continue;
    if (!one.buffer->block) Fetch(one, stream);
    waits = waits || (one.buffer->is_away() && !Swapper::IsIdle(*one.buffer));
  }
  if (waits && moment.op != 0) room_.LookAhead();
  for (size_t i = 0; i < added.size(); ++i) {
    if (added[i].access != Access::kNone && !added[i].at_home)
      Arrive(added[i], *storages[i], stream);
  }
}

void Total::Predict(std::span<PinnedBuffer> buffers, Moment moment) {
  const auto weight = std::ranges::find_if(
      buffers, [](const PinnedBuffer& one) { return one.buffer->trail.weight != 0; });
  Buffer* const anchor = weight != buffers.end() ? weight->buffer.get() : nullptr;
  const bool trains = c10::GradMode::is_enabled();
  if (anchor != nullptr && moment.counted)
    recomputes_ = recomputes_ || (trains && InBackwardPass());
  forecast_.Advance(moment.op, anchor != nullptr ? &anchor->trail : nullptr, trains,
                    moment.counted);
  for (size_t i = 0; i < buffers.size(); ++i) {
    Buffer& buffer = *buffers[i].buffer;
    if (buffer.trail.weight != 0 && moment.counted && buffer.trail.last_step != forecast_.step())
      buffer.first_used_in_call = phase == Phase::kModelCall && !InBackwardPass();
    buffer.loaded_in_vain = false;
    forecast_.Use(buffer.trail, i, buffers[i].access);
  }
}

void Total::Fetch(PinnedBuffer& pinned, tg_stream stream) {
  Buffer& buffer = *pinned.buffer;
  const std::shared_ptr<Model> model = buffer.model;
  const Block block = Claim(buffer.size, stream, model.get());
  if (!block && model != nullptr && model->resident + buffer.size > model->budget) {
    swapper_.supply().ThrowOutOfMemory(buffer.size, ExplainBudget(*model, buffer));
  }
  if (!block) swapper_.supply().ThrowOutOfMemory(buffer.size, Explain(buffer.size));
  // Another thread may have fetched it meanwhile.
  if (buffer.block) {
    swapper_.supply().FreeBlock(block.start);
    return;
  }
  const bool load = pinned.access != Access::kOverwrite || buffer.pins > 1;
  swapper_.Give(buffer, block, load);
  pinned.unfilled = !load;
  misses_ += load ? 1 : 0;
}

void Total::Arrive(const PinnedBuffer& pinned, c10::StorageImpl& storage, tg_stream stream) {
  Buffer& buffer = *pinned.buffer;
  while (buffer.is_away()) {
    TORCH_CHECK(buffer.block, "Tidegate: another thread could not load ", buffer.label());
    const uint64_t copies = buffer.copies;
    const bool loaded = swapper_.Await(buffer, stream);
    if (!buffer.is_away() || buffer.copies != copies) continue;
    if (!loaded) {
      const std::string error = tg_last_error();
      if (buffer.block) swapper_.Drop(buffer);
      TORCH_CHECK(false, "Tidegate: ", error);
    }
    if (buffer.block && (pinned.unfilled || !swapper_.ReloadIfWritten(buffer)))
      swapper_.Install(buffer, storage);
  }
  const bool written = Swapper::Wake(buffer, storage) || pinned.access != Access::kRead;
  const bool is_new_stream = std::ranges::find(buffer.streams, stream) == buffer.streams.end();
  // If the store has failed the buffer is dirty, as it is about to be anyway.
  if (is_new_stream || (written && buffer.state != State::kDirty)) swapper_.Await(buffer, stream);
  if (is_new_stream) swapper_.NoteStream(buffer, stream);
  if (written && !pinned.unfilled) buffer.state = State::kDirty;
}

void Total::Unpin(PinnedBuffers& pinned, std::span<c10::StorageImpl* const> results, Moment moment,
                  bool succeeded) {
  if (is_inherited()) return;
  const std::scoped_lock lock(lock_);
  const bool plans = moment.op != 0 && room_.planning();
  // The results' places follow those of any operands.
  size_t position = 1024;
  for (c10::StorageImpl* storage : results) {
    std::shared_ptr<Buffer> buffer = Find(*storage);
    if (buffer == nullptr || buffer->listed || buffer->pins > 0) continue;
    if (plans) forecast_.Use(buffer->trail, position++, Access::kOverwrite);
    ++buffer->pins;
    pinned.push_back({std::move(buffer), Access::kRead});
  }
  const bool may_move = plans && succeeded && !swapper_.supply().IsCapturing();
  for (const auto& [buffer, access, unfilled, at_home] : std::exchange(pinned, {})) {
    if (at_home) {
      buffer->trail.needed = false;
      // This bounds what the work leaves in memory. After an error the next load tries again.
      if (--buffer->pins_at_home == 0) Swapper::TakeWrites(*buffer);
    }
    if (unfilled && buffer->block && buffer->state != State::kDead) {
      // Work that has failed may have written nothing, and the home still has the old contents.
      if (succeeded || !swapper_.Drop(*buffer)) buffer->state = State::kDirty;
    }
    --buffer->pins;
    room_.List(*buffer);
    if (may_move && buffer->listed && buffer->trail.will_leave && buffer->state == State::kDirty &&
        room_.is_short())
      swapper_.Store(*buffer);
  }
  if (may_move) room_.LookAhead();
}

bool Total::HasRoomFor(size_t more) {
  const std::scoped_lock lock(lock_);
  return !room_.is_short() && more <= room_.spare() && swapper_.ledger().away() == 0;
}

void Total::EndOperator(size_t bytes) {
  --running_;
  if (bytes > largest_operator_.load(std::memory_order_relaxed)) largest_operator_ = bytes;
}

void Total::EndStep() {
  const std::scoped_lock lock(lock_);
  if (swapper_.supply().IsCapturing()) return;
  forecast_.EndStep();
  tg_swap_next_pass(swapper_.space().get(), swapper_.OrHost(swapper_.supply().CurrentStream()));
  holds_.EndStepLoans();
  HomeTrimmer::Get().Clear();
}

void Total::OnTripped(Buffer& buffer) {
  buffer.armed = false;
  holds_.Lend(buffer, LoanTerm::kLaunch);
}

}  // namespace tidegate::pytorch::total
