// Predicts when each buffer is next used, from what happened at the same place one step earlier.
//
// Activations are new in every step, and their sizes may change, so a place is named by the program
// and not by the buffer: it is the last use of a weight (the anchor), and the number of operators
// since. A difference between two steps therefore spoils the forecast only until the next weight.
//
// Time is counted in operators. The cursor is the time at which the present place was last passed,
// and a buffer is due at the time at which the place of its next use was:
//
//   last step    ... cursor ........ due ...... | this step  ... now
//
// What is due well before the cursor has not been used when expected, and is overdue.
// Thread-compatible.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_FORECAST_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_FORECAST_H_

#include <cstddef>
#include <cstdint>
#include <unordered_map>

namespace tidegate::pytorch::total {

enum class Access : uint8_t {
  kRead,
  kWrite,
  // All of it is written, and none read.
  kOverwrite,
  // An operator from outside PyTorch may write what its schema says that it reads. A weight counts
  // as read all the same, since storing it in every pass would cost too much.
  kUndeclared,
  // It need not be on the device: it is used at home, or is freed.
  kNone,
};

// What the forecast knows of one buffer.
struct Trail {
  uint64_t due = 0;
  // Whether the next use needs the contents on the device.
  bool needed = true;
  // Whether the buffer had to leave the device after this place the last time, and has now.
  bool will_leave = false;
  bool has_left = false;

  // The place and the time of its last use.
  uint64_t place = 0;
  uint64_t used_at = 0;
  bool predicted = false;

  // Nonzero for a weight, whose uses are counted in each step.
  uint64_t weight = 0;
  uint64_t counted_in_step = 0;
  uint64_t uses = 0;
  // The step of its last use, and the time of its first use in that.
  uint64_t last_step = 0;
  uint64_t first_used_at = 0;
};

class Forecast {
 public:
  // A next use within this many operators is not worth remembering.
  static constexpr uint64_t kSoon = 16;

  uint64_t cursor() const { return cursor_; }
  uint64_t step() const { return step_; }
  bool IsOverdue(const Trail& trail) const { return trail.due + kSoon < cursor_; }
  // Whether it is due soon only because it has just been used, on a path that is new.
  bool IsGuess(const Trail& trail) const {
    return !trail.predicted && trail.weight == 0 && trail.used_at <= cursor_;
  }

  // Begins an operator, which takes this weight or, with null, none. `trains` says that autograd
  // is recording: from then until EndStep(), each use of a weight is a place of its own. One that
  // is not `counted` does not shift the later ones.
  void Advance(uint64_t op, Trail* weight, bool trains, bool counted);
  // Notes that the present operator takes or makes the buffer, and predicts its next use.
  void Use(Trail& trail, size_t position, Access access);
  void NoteDeath(Trail& trail) { Learn(trail, Access::kNone); }
  void EndStep();

 private:
  struct NextUse {
    uint64_t anchor = 0;
    uint32_t offset = 0;
    bool needed = false;
    bool after_leaving = false;
  };

  void Learn(Trail& trail, Access access);

  uint64_t now_ = 0;
  uint64_t cursor_ = 0;
  uint64_t step_ = 1;
  bool counting_ = false;

  uint64_t op_ = 0;
  bool counted_ = true;
  uint64_t anchor_ = 0;
  uint32_t offset_ = 0;
  // How many anchors in a row have been new.
  int new_anchors_ = 0;

  // When each anchor was last passed.
  std::unordered_map<uint64_t, uint64_t> anchors_;
  // By the place of a use.
  std::unordered_map<uint64_t, NextUse> next_uses_;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_FORECAST_H_
