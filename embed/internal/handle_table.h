// Turns objects into the C interface's handles and back.
//
// A handle is a kind, a serial number and a slot. It is never followed as a pointer, so one that is
// stale, foreign or of another kind is told apart safely. Thread-safe, and it takes no lock.

#ifndef TIDEGATE_EMBED_INTERNAL_HANDLE_TABLE_H_
#define TIDEGATE_EMBED_INTERNAL_HANDLE_TABLE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace tidegate::internal {

// A table is meant to be a global, which costs only the pages that are used and is never destroyed.
// `Object::kKind` names the kind of handle in messages.
template <typename Handle, typename Object, uint8_t kTag, size_t kSlots>
class HandleTable {
 public:
  static_assert(kSlots <= 1 << 20);

  absl::StatusOr<Handle*> Add(std::unique_ptr<Object> object) {
    for (size_t tries = 0; tries < kSlots; ++tries) {
      const uintptr_t serial = serials_.fetch_add(1, std::memory_order_relaxed);
      const uintptr_t handle = (uintptr_t{kTag} << 56) | (serial & ((uintptr_t{1} << 56) - 1));
      Slot& slot = slots_[handle % kSlots];
      Object* empty = nullptr;
      if (!std::atomic_ref(slot.object).compare_exchange_strong(empty, object.get())) continue;
      [[maybe_unused]] const Object* const owned_by_the_slot = object.release();
      std::atomic_ref(slot.handle).store(handle);
      return reinterpret_cast<Handle*>(handle);  // NOLINT(performance-no-int-to-ptr)
    }
    return absl::ResourceExhaustedError(
        absl::StrCat("no more than ", kSlots, " ", Object::kKind, " handles can be open at once"));
  }

  Object* FindOrNull(const Handle* handle) const {
    const auto bits = reinterpret_cast<uintptr_t>(handle);
    Slot& slot = slots_[bits % kSlots];
    if (bits == 0 || std::atomic_ref(slot.handle).load(std::memory_order_acquire) != bits)
        [[unlikely]]
      return nullptr;
    return std::atomic_ref(slot.object).load(std::memory_order_relaxed);
  }

  absl::StatusOr<Object*> Find(const Handle* handle) const {
    if (Object* const object = FindOrNull(handle)) [[likely]]
      return object;
    return NotOpen(handle);
  }

  // Destroys the object.
  absl::Status Close(const Handle* handle) {
    auto bits = reinterpret_cast<uintptr_t>(handle);
    Slot& slot = slots_[bits % kSlots];
    if (bits == 0 || !std::atomic_ref(slot.handle).compare_exchange_strong(bits, 0))
      return NotOpen(handle);
    const std::unique_ptr<Object> closed(std::atomic_ref(slot.object).exchange(nullptr));
    return absl::OkStatus();
  }

 private:
  // Both are accessed atomically. As std::atomic members they would have constructors, and clang
  // refuses to run a million of those at compile time.
  struct Slot {
    uintptr_t handle;
    Object* object;
  };

  [[gnu::noinline]] static absl::Status NotOpen(const Handle* handle) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the ", Object::kKind, handle == nullptr ? " is null" : " was closed, or never was one"));
  }

  std::atomic<uintptr_t> serials_;
  mutable std::array<Slot, kSlots> slots_{};
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_HANDLE_TABLE_H_
