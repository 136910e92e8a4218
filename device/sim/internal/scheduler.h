// Decides which stream's work runs next. Thread-compatible.

#ifndef TIDEGATE_DEVICE_SIM_INTERNAL_SCHEDULER_H_
#define TIDEGATE_DEVICE_SIM_INTERNAL_SCHEDULER_H_

#include <cstdint>
#include <list>
#include <memory>
#include <variant>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "tidegate/device/sim/internal/split_mix.h"
#include "tidegate/device/sim/options.h"

namespace tidegate::internal {

class SimScheduler {
 public:
  struct Queue;

  // A place in a queue, which is reached when its first `count` tasks have finished. With no queue
  // it counts as reached.
  struct Position {
    std::shared_ptr<Queue> queue;
    uint64_t count = 0;

    bool reached() const { return queue == nullptr || queue->finished >= count; }
  };

  // A recorded event. Query() may answer "not ready" this many more times before it must run the
  // work.
  struct Event {
    Position position;
    uint32_t not_ready_answers = 0;
  };

  using Work = absl::AnyInvocable<void() &&>;
  // A task is either work to run, or a wait that blocks its queue until the position is reached.
  using Task = std::variant<Position, Work>;

  struct Queue {
    // The chance, out of kFullPace, that its next task runs when time passes.
    uint32_t pace = 0;
    uint64_t finished = 0;
    std::list<Task> tasks;
  };

  explicit SimScheduler(const SimOptions& options);
  SimScheduler(const SimScheduler&) = delete;
  SimScheduler& operator=(const SimScheduler&) = delete;
  ~SimScheduler();

  std::shared_ptr<Queue> NewQueue();
  void Submit(const std::shared_ptr<Queue>& queue, Task task);
  Event Record(const std::shared_ptr<Queue>& queue);
  // Whether the event is complete. Once its "not ready" answers are used up, this runs the work
  // that the event needs, and no other.
  bool Query(Event& event);

  // Lets every queue run at its pace.
  void PassTime();
  void Drain();
  bool idle() const { return busy_.empty(); }

 private:
  static constexpr uint32_t kFullPace = 64;

  uint32_t ChoosePace();
  // Runs the queue's next task. Returns false if there is none, or if it is a wait that is not
  // over.
  static bool Step(Queue& queue);
  static void Reach(const Position& position);
  void ForgetIdleQueues();

  SplitMix64 random_;
  const SimSchedule schedule_;
  // The queues that have tasks. This list keeps the queue of a destroyed stream alive until it is
  // empty.
  std::vector<std::shared_ptr<Queue>> busy_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_SCHEDULER_H_
