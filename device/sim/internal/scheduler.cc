#include "tidegate/device/sim/internal/scheduler.h"

#include <array>
#include <utility>

namespace tidegate::internal {
namespace {

SimSchedule ChooseSchedule(SplitMix64& dice) {
  using enum SimSchedule;
  // Prompt work hides most mistakes, so it is rare.
  constexpr std::array kMix = {kPrompt,   kUneven,   kUneven,     kStarving,
                               kStarving, kStarving, kLastMoment, kLastMoment};
  return kMix[dice.Below(kMix.size())];
}

}  // namespace

SimScheduler::SimScheduler(const SimOptions& options)
    : dice_(options.seed), schedule_(options.schedule.value_or(ChooseSchedule(dice_))) {}

SimScheduler::~SimScheduler() {
  // Queues that wait for each other own each other.
  for (const std::shared_ptr<Queue>& queue : busy_) queue->tasks.clear();
}

uint32_t SimScheduler::ChoosePace() {
  switch (schedule_) {
    case SimSchedule::kPrompt:
      return kFullPace;
    case SimSchedule::kUneven:
      return kFullPace >> dice_.Below(7);
    case SimSchedule::kStarving:
      return dice_.OneIn(3) ? 0 : kFullPace;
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
  constexpr uint32_t kMostExcuses = 12;
  // A task of its own, so that the event can finish later than the work before it.
  Submit(queue, Position());
  return {{queue, queue->finished + queue->tasks.size()}, 1 + dice_.Below(kMostExcuses)};
}

bool SimScheduler::Query(Event& event) {
  if (event.position.reached()) return true;
  if (event.excuses > 0) {
    --event.excuses;
    return false;
  }
  Reach(event.position);
  ForgetIdleQueues();
  return true;
}

void SimScheduler::PassTime() {
  if (schedule_ == SimSchedule::kLastMoment || idle()) return;
  const size_t first = dice_.Below(busy_.size());
  for (size_t i = 0; i < busy_.size(); ++i) {
    Queue& queue = *busy_[(first + i) % busy_.size()];
    while (dice_.Below(kFullPace) < queue.pace && Step(queue)) {
    }
  }
  ForgetIdleQueues();
}

void SimScheduler::Drain() {
  for (; !idle(); ForgetIdleQueues()) {
    const std::shared_ptr<Queue>& queue = busy_[dice_.Below(busy_.size())];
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

// A wait names only tasks that were submitted before it, so no queue is on the stack twice.
void SimScheduler::Reach(const Position& position) {
  while (!position.reached()) {
    if (!Step(*position.queue)) Reach(std::get<Position>(position.queue->tasks.front()));
  }
}

void SimScheduler::ForgetIdleQueues() {
  std::erase_if(busy_, [](const std::shared_ptr<Queue>& queue) { return queue->tasks.empty(); });
}

}  // namespace tidegate::internal
