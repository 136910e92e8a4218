// Whose turn it is, among the leases that do not fit the budget yet.
//
// Leases wait first come, first served, and one tries for memory at a time, so two can never each
// get half of what they need. A thread that already holds a lease does not queue behind others,
// since they may be waiting for that lease to close. The queue only decides; its caller does the
// waiting. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_QUEUE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_QUEUE_H_

#include <cstdint>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"

namespace tidegate::internal {

class LeaseQueue {
 public:
  // The calling thread's place in the queue, for as long as it lives.
  class Ticket {
   public:
    Ticket(LeaseQueue& queue, std::thread::id thread);
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;
    ~Ticket();

    // Whether nobody else is trying, and nobody who should go first is waiting.
    bool MayTry() const;
    // Whether it may make its last try, which a lease that has waited long enough makes out of
    // turn.
    bool MayTryOutOfTurn() const { return queue_.trying_ == nullptr; }
    // Whether its last try failed, and no lease has closed since that try began.
    bool stuck() const { return failed_ && closes_at_try_ == queue_.closes_; }
    // Whether another try may go better: a lease has closed, or another thread can still close one.
    // If not, waiting would be a deadlock.
    bool CanWait() const;

    // REQUIRES: MayTry() or MayTryOutOfTurn().
    void BeginTry();
    // Until the ticket is gone, new leases and prefetches then leave the memory to it.
    void NoteFailure() { failed_ = true; }
    void EndTry() { queue_.trying_ = nullptr; }

   private:
    friend class LeaseQueue;

    LeaseQueue& queue_;
    const std::thread::id thread_;
    bool failed_ = false;
    uint64_t closes_at_try_ = 0;
  };

  // A lease counts as its opener's, whichever thread closes it.
  void NoteOpen(std::thread::id opener);
  void NoteClose(std::thread::id opener);

  bool has_holders() const { return !holders_.empty(); }
  bool empty() const { return tickets_.empty(); }
  // Whether a waiter has found that there is not enough memory while others' leases are open.
  bool starved() const;
  // Whether a new lease may go ahead without a ticket, if it finds its memory at once.
  bool MayPass(std::thread::id thread) const { return empty() || !starved() || Holds(thread); }
  bool IsTrying(std::thread::id thread) const {
    return trying_ != nullptr && trying_->thread_ == thread;
  }

 private:
  struct Holder {
    std::thread::id thread;
    uint32_t leases;
  };

  bool Holds(std::thread::id thread) const;

  absl::InlinedVector<Holder, 4> holders_;
  // In the order of their arrival.
  std::vector<const Ticket*> tickets_;
  const Ticket* trying_ = nullptr;
  uint64_t closes_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_QUEUE_H_
