// What a total knows of one allocation. Everything here is guarded by the total's lock.
//
//              allocated, or written
//                       |
//                       v      store           ends
//                    kDirty ---------> kStoring ----> kClean <------+
//                                                       | evicted   | used
//                                                       v           |
//                                                     kAway ---> kLoading
//
// In the upper three states the storage is an ordinary one over its block. In the lower two it
// points at its home on the CPU, and nowhere on a GPU.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_BUFFER_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_BUFFER_H_

#include <c10/core/StorageImpl.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>

#include "tidegate/tidegate.h"
#include "tidegate/torch/total/forecast.h"

namespace tidegate::pytorch::total {

// Smaller allocations never leave the device, since a home takes whole pages.
inline constexpr size_t kSmallestMovable = 4096;
inline constexpr size_t kNoLimit = std::numeric_limits<size_t>::max() / 4;

enum class Kind : uint8_t { kWeights, kActivations, kGradients, kOptimizer, kOther };
inline constexpr std::array kKindNames = {"weights", "activations", "gradients", "optimizer",
                                          "other"};

// The weights of one call of offload().
struct Model {
  size_t budget = kNoLimit;
  size_t resident = 0;
  size_t peak_resident = 0;
};

struct Block {
  explicit operator bool() const { return data != nullptr; }

  // What the pool gave. `data` may lie a little further in, on a page.
  void* start = nullptr;
  std::byte* data = nullptr;
  tg_stream stream = nullptr;
};

// Work on some buffers that has been put off until one of them is next used.
class DeferredWork;

struct Buffer : std::enable_shared_from_this<Buffer> {
  enum class State : uint8_t { kDirty, kStoring, kClean, kAway, kLoading, kDead };

  bool is_away() const { return state == State::kAway || state == State::kLoading; }
  const char* label() const {
    return name.empty() ? kKindNames[static_cast<size_t>(kind)] : name.c_str();
  }

  uint64_t id = 0;
  size_t size = 0;
  Kind kind = Kind::kOther;
  // These two are set for a weight.
  std::shared_ptr<Model> model;
  std::string name;
  // Unset until an operator has shown whose memory this is. Until then it cannot move.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;

  State state = State::kDirty;
  Block block;
  // The streams that have used the block.
  c10::SmallVector<tg_stream, 2> streams;
  // The slot needs its space to stay open, and so is declared after it.
  std::shared_ptr<tg_swap> space;
  std::unique_ptr<tg_slot, decltype(&tg_slot_close)> slot{nullptr, tg_slot_close};
  // How many copies have begun.
  uint64_t copies = 0;
  // Grows whenever the contents may have changed.
  uint64_t writes = 0;
  // Whether the slot is still a checkpoint's.
  bool in_checkpoint = false;
  // Whether the tripwire has been set.
  bool armed = false;

  // While this is above zero the buffer stays where it is.
  int pins = 0;
  // Whether one of the pins is for good, and whether one is for as long as it is a model's weight.
  bool fixed = false;
  bool kept = false;
  // The pins of work at its home, and the operator until which the home's address is lent.
  int pins_at_home = 0;
  uint64_t home_lent_until = 0;
  bool listed = false;
  Trail trail;
  // It was loaded ahead and evicted unused, so its next load waits until it is nearly due.
  bool loaded_in_vain = false;
  // Whether the first use of a weight in this step was by an operator in the model's call.
  bool first_used_in_call = false;
  std::shared_ptr<DeferredWork> deferred;
};

// Bytes, by kind.
class Ledger {
 public:
  struct Entry {
    uint64_t bytes = 0;
    uint64_t resident = 0;
    uint64_t peak_resident = 0;
    uint64_t loaded = 0;
    uint64_t stored = 0;
  };

  // A buffer is removed before its kind, its model or its block changes, and added again after.
  void Add(const Buffer& buffer);
  void Remove(const Buffer& buffer);

  Entry& of(Kind kind) { return kinds_[static_cast<size_t>(kind)]; }
  const std::array<Entry, kKindNames.size()>& kinds() const { return kinds_; }
  size_t resident() const { return all_.resident; }
  size_t away() const { return all_.bytes - all_.resident; }
  // The most that has been alive at once, wherever it was.
  size_t peak_bytes() const { return peak_bytes_; }
  // Starts the peaks and the transfers again.
  void Reset();

 private:
  std::array<Entry, kKindNames.size()> kinds_;
  Entry all_;
  size_t peak_bytes_ = 0;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_BUFFER_H_
