// One new allocator, measured once on one piece of work.

#ifndef TIDEGATE_BENCH_PEERS_TRIAL_H_
#define TIDEGATE_BENCH_PEERS_TRIAL_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "tidegate/bench/peers/allocator_under_test.h"
#include "tidegate/bench/peers/libraries.h"
#include "tidegate/bench/peers/stand_in/control.h"
#include "tidegate/bench/peers/work.h"

namespace tidegate::peers {

// What a pass over the work takes, once the allocator has grown.
struct Usage {
  size_t peak_reserved = 0;
  // Only the stand-in counts calls. Those that make one stream follow another are apart.
  CallCounts calls{};
  CallCounts calls_for_edges{};
};

class Trial {
 public:
  // `libraries` and `work` must outlive it.
  Trial(const Libraries& libraries, const Work& work, std::optional<size_t> budget);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  // For an allocation and its free, as each thread sees it.
  double Nanoseconds();
  // These two are for work with one thread.
  Usage Use();
  // The calls that one pass made, or nothing if it did not fit.
  std::optional<CallCounts> RunOnce();

 private:
  // False if the step is an allocation that does not fit.
  bool Take(const Step& step, void** address = nullptr);
  void MustTake(const Step& step, void** address = nullptr);
  void Run(const Steps& steps, size_t times = 1);
  void Tick();
  CallCounts OwnCalls() const;
  CallCounts AllCalls() const;

  const Libraries& libraries_;
  const Work& work_;
  const StandInControl* const stand_in_;
  const CallCounts calls_before_;
  std::unique_ptr<AllocatorUnderTest> allocator_;
  // The stand-in's clock. It is null unless a stream lags.
  std::atomic<uint64_t>* now_ = nullptr;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_TRIAL_H_
