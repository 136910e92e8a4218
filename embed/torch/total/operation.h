// One operator's use of its tensors, on the calling thread. They are on their devices from Begin()
// until it is destroyed.
//
// An operator that another's kernel calls is nested: it brings what it takes, but the forecast does
// not see it, and what it makes stays put. So is one on a thread that is not the program's.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_OPERATION_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_OPERATION_H_

#include <c10/core/StorageImpl.h>
#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

class Operation {
 public:
  // `name` must outlive it. `op` is as in Moment.
  Operation(std::string_view name, uint64_t op, bool counted = true);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation();

  // The calling thread's outermost one, or null.
  static Operation* current();
  static std::string NameOfCurrent();
  // Whether storages that the calling thread shows to a total may move afterwards.
  static bool MayAttach();
  // Counts an allocation, or with a negative size a free, towards the current one.
  static void NoteAllocation(ptrdiff_t size);

  bool is_outermost() const { return current() == this; }
  std::string name() const { return std::string(name_); }

  // False for what is under no total, or too small to move.
  bool Follows(const c10::StorageImpl& storage) { return PartOf(storage) != nullptr; }
  // It skips what it does not follow. A storage may be added more than once.
  void Add(c10::StorageImpl& storage, Access access);
  // Whether what has been added since the last Begin() is a good part of a total.
  bool IsLarge() const;
  // More may be added and begun afterwards.
  void Begin();
  // Each of these must live until End().
  void AddResult(c10::StorageImpl& storage);
  // Without it, the work counts as having failed.
  void End();
  // Calls `visit` with each total and the buffers that are pinned there.
  void ForEachPart(const std::function<void(Total&, const PinnedBuffers&)>& visit) const;

  // --- For the error that says that it does not fit

  // Gives the size of all results, without making them.
  void SetEstimate(std::function<size_t()> estimate) { estimate_ = std::move(estimate); }
  size_t BytesStillToMake() const;
  size_t BytesAway() const;
  // Those of the current one's that are the model's weights. It counts `buffer` in any case.
  static size_t BytesAwayOf(const Model& model, const Buffer& buffer);
  size_t CountTensors() const;

 private:
  struct Part {
    Total* total;
    c10::SmallVector<Operand, 6> added;
    PinnedBuffers pinned;
    c10::SmallVector<c10::StorageImpl*, 2> results;
    bool begun = false;
  };

  // Null if there is nothing to do for the storage.
  Part* PartOf(const c10::StorageImpl& storage);
  Part& PartOf(Total& total);
  void Finish(bool succeeded);

  const std::string_view name_;
  Moment moment_;
  Operation* outer_ = nullptr;
  c10::SmallVector<Part, 1> parts_;
  ptrdiff_t allocated_ = 0;
  ptrdiff_t peak_allocated_ = 0;
  std::function<size_t()> estimate_;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_OPERATION_H_
