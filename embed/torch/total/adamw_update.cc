#include "tidegate/torch/total/adamw_update.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/total/deferred_work.h"
#include "tidegate/torch/total/operation.h"

namespace tidegate::pytorch::total {
namespace {

enum Array : uint8_t { kWeight, kGradient, kFirstMoment, kSecondMoment, kArrays };

constexpr uint64_t kAdamWOperator = 1;
constexpr size_t kSliceAlignment = 4096;

size_t SizeOf(const TensorUpdate& update) { return update.settings.count * sizeof(float); }

// Whether an array that is away is better passed through in slices than loaded.
bool IsSliced(const Total& total, const TensorUpdate& update, size_t array) {
  return array != kWeight && SizeOf(update) > total.limit() / 12 &&
         update.storages[array]->nbytes() == SizeOf(update);
}

// A piece of the device's memory through which one array passes.
class Window {
 public:
  Window(Total& total, std::shared_ptr<Buffer> buffer, size_t size)
      : total_(total),
        buffer_(std::move(buffer)),
        memory_(c10::GetAllocator(total.swapper().device().type())->allocate(size)) {}
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;
  ~Window() { Wait(); }

  float* data() const { return static_cast<float*>(memory_.get()); }
  void Copy(bool to_home, size_t offset, size_t size) {
    const std::scoped_lock lock(total_.lock());
    // A load that ran ahead would have the old contents.
    if (buffer_->block) {
      total_.swapper().Await(*buffer_, buffer_->block.stream);
      total_.swapper().Drop(*buffer_);
    }
    total_.swapper().CopyPart(*buffer_, to_home, offset, memory_.get(), size);
  }
  tg_status Wait() {
    Swapper& swapper = total_.swapper();
    return tg_slot_wait(buffer_->slot.get(), swapper.OrHost(swapper.supply().CurrentStream()));
  }

 private:
  Total& total_;
  const std::shared_ptr<Buffer> buffer_;
  const c10::DataPtr memory_;
};

// The updates that share one launch. Only one that is alone is sliced.
class Batch final : public DeferredWork {
 public:
  Batch(Total& total, tg_adamw* adamw, std::span<const TensorUpdate> updates)
      : DeferredWork(total), adamw_(adamw), updates_(updates.begin(), updates.end()) {
    for (const TensorUpdate& update : updates) {
      for (c10::StorageImpl* storage : update.storages)
        storages_.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage));
    }
    stream_ = c10::impl::VirtualGuardImpl(device().type()).getStream(device());
  }

  void CountSteps() const {
    for (const TensorUpdate& update : updates_)
      *update.step = static_cast<float>(update.settings.step);
  }

 private:
  using Windows = std::array<std::optional<Window>, kArrays>;

  c10::Device device() const { return total().swapper().device(); }

  void Perform() override {
    // The program has ordered the update on the stream of the step, and not on the present one.
    const c10::Stream user = c10::impl::VirtualGuardImpl(device().type()).getStream(device());
    {
      const c10::StreamGuard on_stream(*stream_);
      Update();
    }
    if (user == *stream_) return;
    c10::Event updated(device().type());
    updated.record(*stream_);
    updated.block(user);
  }

  void Update() {
    Operation operation("tidegate::adamw", kAdamWOperator, /*counted=*/false);
    for (const TensorUpdate& update : updates_)
      operation.Add(*update.storages[kWeight], Access::kWrite);
    // The weights come first, since making room for them decides what else is away.
    operation.Begin();
    for (const TensorUpdate& update : updates_) {
      for (size_t array = kGradient; array < kArrays; ++array) {
        if (updates_.size() == 1 && done_ == 0) sliced_[array] = BufferToSlice(update, array);
        const Access access = array == kGradient ? Access::kRead : Access::kWrite;
        operation.Add(*update.storages[array], sliced_[array] != nullptr ? Access::kNone : access);
      }
    }
    operation.Begin();
    if (std::ranges::count(sliced_, nullptr) == kArrays) {
      std::vector<tg_adamw_update> whole;
      whole.reserve(updates_.size());
      for (const TensorUpdate& update : updates_)
        whole.push_back(SliceOf(update, {}, 0, SizeOf(update)));
      Launch(whole);
    } else {
      UpdateInSlices();
    }
    operation.End();
  }

  // Null if the array is to be used whole.
  std::shared_ptr<Buffer> BufferToSlice(const TensorUpdate& update, size_t array) const {
    if (!IsSliced(total(), update, array)) return nullptr;
    const std::scoped_lock lock(total().lock());
    std::shared_ptr<Buffer> buffer = total().Find(*update.storages[array]);
    if (buffer == nullptr || !buffer->listed) return nullptr;
    // Whatever stays is pinned, and must leave room for the windows.
    const bool all_fit = kArrays * SizeOf(update) < total().limit() / 4 * 3;
    if (buffer->block && all_fit && !buffer->is_away()) return nullptr;
    total().room().Evict(*buffer);
    return buffer->block ? nullptr : buffer;
  }

  // After an error the windows stay, with what has not been stored, for the next attempt.
  void UpdateInSlices() {
    const TensorUpdate& update = updates_.front();
    const size_t bytes = SizeOf(update);
    if (done_ == 0) {
      const size_t largest = std::min<size_t>(total().limit() / 32, size_t{16} << 20);
      slice_ = std::max(largest / kSliceAlignment, size_t{1}) * kSliceAlignment;
      for (size_t array = 0; array < kArrays; ++array) {
        windows_[array].reset();
        if (sliced_[array] != nullptr) windows_[array].emplace(total(), sliced_[array], slice_);
      }
    }
    while (true) {
      if (unstored_ > 0) CopySlice(/*to_home=*/true, done_ - unstored_, unstored_);
      unstored_ = 0;
      if (done_ == bytes) break;
      const size_t size = std::min(slice_, bytes - done_);
      CopySlice(/*to_home=*/false, done_, size);
      Launch({SliceOf(update, windows_, done_, size)});
      done_ += size;
      unstored_ = size;
    }
    for (std::optional<Window>& window : windows_) window.reset();
  }

  void CopySlice(bool to_home, size_t offset, size_t size) {
    const auto windows = std::span(windows_).subspan(to_home ? kFirstMoment : kGradient);
    for (std::optional<Window>& window : windows) {
      // This also lets a copy that is tried again start with no error from the last attempt.
      if (window) window->Wait();
      if (window) window->Copy(to_home, offset, size);
    }
    for (std::optional<Window>& window : windows) Check(window ? window->Wait() : TG_OK);
  }

  static tg_adamw_update SliceOf(const TensorUpdate& update, const Windows& windows, size_t offset,
                                 size_t size) {
    const auto address = [&](Array array) {
      if (windows[array]) return windows[array]->data();
      auto* const start = static_cast<std::byte*>(update.storages[array]->mutable_data());
      return reinterpret_cast<float*>(start + update.offsets[array] + offset);
    };
    tg_adamw_update slice = update.settings;
    slice.count = size / sizeof(float);
    slice.weights = address(kWeight);
    slice.gradient = address(kGradient);
    slice.first_moment = address(kFirstMoment);
    slice.second_moment = address(kSecondMoment);
    return slice;
  }

  void Launch(const std::vector<tg_adamw_update>& slices) const {
    Swapper& swapper = total().swapper();
    std::vector<const tg_adamw_update*> pointers;
    for (const tg_adamw_update& slice : slices) {
      if (device().is_cpu()) Check(tg_adamw_step(adamw_, &slice));
      pointers.push_back(&slice);
    }
    if (device().is_cpu()) return;
    Check(tg_adamw_step_many(adamw_, swapper.runtime(), swapper.supply().CurrentStream(),
                             pointers.data(), pointers.size()));
  }

  tg_adamw* const adamw_;
  const std::vector<TensorUpdate> updates_;
  std::vector<c10::Storage> storages_;
  std::optional<c10::Stream> stream_;
  // Null for an array that is used whole.
  std::array<std::shared_ptr<Buffer>, kArrays> sliced_;
  Windows windows_;
  // The size of a slice, how many bytes have been updated, and how many of those are not yet home.
  size_t slice_ = 0;
  size_t done_ = 0;
  size_t unstored_ = 0;
};

// The buffers of the updates, or none unless all can wait and share nothing with other work.
std::vector<std::shared_ptr<Buffer>> BuffersToDefer(Total& total,
                                                    std::span<const TensorUpdate> updates) {
  std::vector<std::shared_ptr<Buffer>> buffers;
  for (const TensorUpdate& update : updates) {
    for (c10::StorageImpl* storage : update.storages) {
      std::shared_ptr<Buffer> buffer = total.Find(*storage);
      if (buffer == nullptr || !buffer->listed || buffer->deferred != nullptr) return {};
      buffers.push_back(std::move(buffer));
    }
  }
  return buffers;
}

// The state is due just before its weight was first used in this step.
void Expect(Total& total, std::span<const TensorUpdate> updates,
            std::span<const std::shared_ptr<Buffer>> buffers) {
  uint64_t due = kNoLimit;
  for (size_t i = 0; i < buffers.size(); i += kArrays)
    due = std::min(due, buffers[i]->trail.first_used_at);
  for (size_t i = 0; i < buffers.size(); ++i) {
    Buffer& buffer = *buffers[i];
    total.room().Unlist(buffer);
    buffer.trail.due = due;
    buffer.trail.needed = !IsSliced(total, updates[i / kArrays], i % kArrays);
    buffer.loaded_in_vain = false;
    total.room().List(buffer);
  }
}

// How many of the first updates share a launch.
size_t CountInBatch(Total& total, std::span<const TensorUpdate> updates, bool is_short) {
  if (total.swapper().device().is_cpu()) return 1;
  // A large batch would need room all at once, and would have to be ready for its first weight.
  const size_t most_bytes = is_short ? std::min(total.limit() / 64, size_t{1} << 20) : kNoLimit;
  const auto is_small = [](const TensorUpdate& u) { return SizeOf(u) < kSmallestMovable; };
  size_t count = 1;
  size_t bytes = SizeOf(updates.front());
  while (count < updates.size() && (bytes += SizeOf(updates[count])) <= most_bytes &&
         (!is_short || is_small(updates[count]) == is_small(updates.front())))
    ++count;
  return count;
}

}  // namespace

void UpdateWithAdamW(Total& total, tg_adamw* adamw, std::span<const TensorUpdate> updates,
                     bool may_defer) {
  DeferredWork::RunAll(total);
  const bool is_short = !total.HasRoomFor(0);
  // All that can wait are deferred before any runs, so that an error leaves the step whole.
  std::vector<std::shared_ptr<Batch>> unprotected;
  std::vector<std::shared_ptr<Batch>> due_now;
  for (size_t count = 0; !updates.empty(); updates = updates.subspan(count)) {
    count = CountInBatch(total, updates, is_short);
    const auto batch = std::make_shared<Batch>(total, adamw, updates.first(count));
    const std::scoped_lock lock(total.lock());
    std::vector<std::shared_ptr<Buffer>> buffers;
    if (is_short) buffers = BuffersToDefer(total, updates.first(count));
    if (buffers.empty()) {
      unprotected.push_back(batch);
      continue;
    }
    // Only an operator sets the work off. Other code might be the first to read the weight.
    bool waits = may_defer;
    for (size_t i = 0; i < buffers.size(); i += kArrays)
      waits = waits && buffers[i]->first_used_in_call;
    if (waits) Expect(total, updates.first(count), buffers);
    if (!waits) due_now.push_back(batch);
    batch->Defer(std::move(buffers));
    batch->CountSteps();
  }
  for (const std::shared_ptr<Batch>& batch : unprotected) {
    batch->Run();
    batch->CountSteps();
  }
  for (std::shared_ptr<Batch>& batch : due_now) std::exchange(batch, nullptr)->Run();
}

}  // namespace tidegate::pytorch::total
