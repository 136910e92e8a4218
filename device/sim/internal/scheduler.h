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

  // The first `count` tasks of a queue, or nothing.
  struct Position {
    std::shared_ptr<Queue> queue;
    uint64_t count = 0;

    bool reached() const { return queue == nullptr || queue->finished >= count; }
  };

  // A position that is reported only after some queries have been put off.
  struct Event {
    Position position;
    uint32_t excuses = 0;
  };

  using Work = absl::AnyInvocable<void() &&>;
  // A position holds the queue until it is reached.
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
  // Out of excuses, it runs what the event needs and nothing else.
  bool Query(Event& event);

  // Lets every queue run at its pace.
  void PassTime();
  void Drain();
  bool idle() const { return busy_.empty(); }

 private:
  static constexpr uint32_t kFullPace = 64;

  uint32_t ChoosePace();
  // Runs the queue's next task, if it has one that is not held.
  static bool Step(Queue& queue);
  static void Reach(const Position& position);
  void ForgetIdleQueues();

  SplitMix64 dice_;
  const SimSchedule schedule_;
  // The queues that have tasks, which keeps those of destroyed streams alive.
  std::vector<std::shared_ptr<Queue>> busy_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_SCHEDULER_H_
