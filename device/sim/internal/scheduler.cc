#include "tidegate/device/sim/internal/scheduler.h"

#include <array>
#include <utility>

namespace tidegate::internal {
namespace {

SimSchedule ChooseSchedule(SplitMix64& generator) {
  using enum SimSchedule;
  // Running work at once hides most mistakes, so kPrompt is chosen least often.
  constexpr std::array kMix = {kPrompt,   kUneven,   kUneven,     kStarving,
                               kStarving, kStarving, kLastMoment, kLastMoment};
  return kMix[generator.Below(kMix.size())];
}

}  // namespace

SimScheduler::SimScheduler(const SimOptions& options)
    : random_(options.seed), schedule_(options.schedule.value_or(ChooseSchedule(random_))) {}

SimScheduler::~SimScheduler() {
  // Queues that wait for each other form a cycle of shared pointers, which this breaks.
  for (const std::shared_ptr<Queue>& queue : busy_) queue->tasks.clear();
}

uint32_t SimScheduler::ChoosePace() {
  switch (schedule_) {
    case SimSchedule::kPrompt:
      return kFullPace;
    case SimSchedule::kUneven:
      return kFullPace >> random_.Below(7);
    case SimSchedule::kStarving:
      return random_.OneIn(3) ? 0 : kFullPace;
    case SimSchedule::kLastMoment:
      break;
  }
  return 0;
}

std::shared_ptr<SimScheduler::Queue> SimScheduler::NewQueue() {
  return std::make_shared<Queue>(Queue{.pace = ChoosePace()});
}

void SimScheduler::Submit(const std::shared_ptr<Queue>& queue, Task task) {
  if (queue->tasks.empty()) busy_.push_back(queue);
  queue->tasks.push_back(std::move(task));
}

SimScheduler::Event SimScheduler::Record(const std::shared_ptr<Queue>& queue) {
  constexpr uint32_t kMaxNotReady = 12;
  // The record is an empty task, so that the event can complete later than the work before it.
  Submit(queue, Position());
  return {{queue, queue->finished + queue->tasks.size()}, 1 + random_.Below(kMaxNotReady)};
}

bool SimScheduler::Query(Event& event) {
  if (event.position.reached()) return true;
  if (event.not_ready_answers > 0) {
    --event.not_ready_answers;
    return false;
  }
  Reach(event.position);
  ForgetIdleQueues();
  return true;
}

void SimScheduler::PassTime() {
  if (schedule_ == SimSchedule::kLastMoment || idle()) return;
  const size_t first = random_.Below(busy_.size());
  for (size_t i = 0; i < busy_.size(); ++i) {
    Queue& queue = *busy_[(first + i) % busy_.size()];
    while (random_.Below(kFullPace) < queue.pace && Step(queue)) {
    }
  }
  ForgetIdleQueues();
}

void SimScheduler::Drain() {
  for (; !idle(); ForgetIdleQueues()) {
    const std::shared_ptr<Queue>& queue = busy_[random_.Below(busy_.size())];
    Reach({queue, queue->finished + 1});
  }
}

bool SimScheduler::Step(Queue& queue) {
  if (queue.tasks.empty()) return false;
  if (Work* work = std::get_if<Work>(&queue.tasks.front())) {
    std::move (*work)();
  } else if (!std::get<Position>(queue.tasks.front()).reached()) {
    return false;
  }
  queue.tasks.pop_front();
  ++queue.finished;
  return true;
}

// The recursion ends because a wait refers only to tasks that were submitted before it.
void SimScheduler::Reach(const Position& position) {
  while (!position.reached()) {
    if (!Step(*position.queue)) Reach(std::get<Position>(position.queue->tasks.front()));
  }
}

void SimScheduler::ForgetIdleQueues() {
  std::erase_if(busy_, [](const std::shared_ptr<Queue>& queue) { return queue->tasks.empty(); });
}

}  // namespace tidegate::internal
