// Owns records, and finds them by id with one array access.
//
// An id's low bits are its slot, and its high bits act as that slot's generation, so an id that was
// removed is refused and not mistaken for a newer one. Ids count up from 0. Once records have been
// removed, an id whose slot is still taken is skipped. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ID_TABLE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ID_TABLE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tidegate::internal {

// `Pointer` owns a record that has the members `id` and `serial`.
template <typename Id, typename Pointer>
class IdTable {
 public:
  using Record = Pointer::element_type;

  // Gives the record its id, and a serial number that goes on counting when ids wrap around.
  Record* Add(Pointer record) {
    if (2 * (size_ + 1) > slots_.size()) Grow();
    while (slots_[SlotOf(static_cast<Id>(next_serial_))] != nullptr) ++next_serial_;
    record->serial = next_serial_++;
    record->id = static_cast<Id>(record->serial);
    ++size_;
    Pointer& slot = slots_[SlotOf(record->id)];
    slot = std::move(record);
    return slot.get();
  }

  // REQUIRES: it is in the table.
  Pointer Remove(Id id) {
    --size_;
    return std::move(slots_[SlotOf(id)]);
  }

  // Null if there is none with that id.
  Record* Find(Id id) const {
    Record* const record = slots_[SlotOf(id)].get();
    return record != nullptr && record->id == id ? record : nullptr;
  }
  bool WasIssued(Id id) const { return static_cast<uint64_t>(id) < next_serial_; }

  // In the order in which they were added.
  std::vector<Record*> All() const {
    std::vector<Record*> all;
    all.reserve(size_);
    for (const Pointer& slot : slots_) {
      if (slot != nullptr) all.push_back(slot.get());
    }
    std::ranges::sort(all, {}, &Record::serial);
    return all;
  }

 private:
  size_t SlotOf(Id id) const { return static_cast<size_t>(id) & (slots_.size() - 1); }

  // Ids that had different slots still do with one more bit.
  void Grow() {
    for (Pointer& record : std::exchange(slots_, std::vector<Pointer>(2 * slots_.size()))) {
      if (record == nullptr) continue;
      const size_t slot = SlotOf(record->id);
      slots_[slot] = std::move(record);
    }
  }

  // A power of two of them, at most half full.
  std::vector<Pointer> slots_ = std::vector<Pointer>(2);
  size_t size_ = 0;
  uint64_t next_serial_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ID_TABLE_H_
