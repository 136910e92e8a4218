#include "tidegate/offload/internal/scheduler/lease_queue.h"

#include <algorithm>

namespace tidegate::internal {

LeaseQueue::Ticket::Ticket(LeaseQueue& queue, std::thread::id thread)
    : queue_(queue), thread_(thread) {
  queue_.tickets_.push_back(this);
}

LeaseQueue::Ticket::~Ticket() { std::erase(queue_.tickets_, this); }

bool LeaseQueue::Ticket::MayTry() const {
  return queue_.trying_ == nullptr && (queue_.tickets_.front() == this || queue_.Holds(thread_));
}

bool LeaseQueue::Ticket::CanWait() const {
  const auto can_close = [this](const Holder& holder) {
    return std::ranges::none_of(queue_.tickets_, [&](const Ticket* ticket) {
      return ticket->thread_ == holder.thread && ticket->stuck();
    });
  };
  return !stuck() || std::ranges::any_of(queue_.holders_, can_close);
}

void LeaseQueue::Ticket::BeginTry() {
  queue_.trying_ = this;
  closes_at_try_ = queue_.closes_;
}

void LeaseQueue::NoteOpen(std::thread::id opener) {
  if (auto* const holder = std::ranges::find(holders_, opener, &Holder::thread);
      holder != holders_.end()) {
    ++holder->leases;
  } else {
    holders_.push_back({opener, 1});
  }
}

void LeaseQueue::NoteClose(std::thread::id opener) {
  ++closes_;
  Holder& holder = *std::ranges::find(holders_, opener, &Holder::thread);
  if (--holder.leases > 0) return;
  holder = holders_.back();
  holders_.pop_back();
}

bool LeaseQueue::starved() const { return std::ranges::any_of(tickets_, &Ticket::failed_); }

bool LeaseQueue::Holds(std::thread::id thread) const {
  return std::ranges::find(holders_, thread, &Holder::thread) != holders_.end();
}

}  // namespace tidegate::internal
