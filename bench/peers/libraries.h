// What one allocator's process loads: a CUDA driver and runtime, and the allocator's shim.

#ifndef TIDEGATE_BENCH_PEERS_LIBRARIES_H_
#define TIDEGATE_BENCH_PEERS_LIBRARIES_H_

#include <memory>
#include <string>

#include "tidegate/bench/peers/allocator_spec.h"
#include "tidegate/bench/peers/allocator_under_test.h"
#include "tidegate/bench/peers/stand_in/control.h"

namespace tidegate::peers {

class Libraries {
 public:
  // `folder` has the shims. REQUIRES: the process has one thread, and has not used CUDA.
  Libraries(const std::string& folder, const AllocatorSpec& spec, bool stand_in);

  // Null over a real driver.
  const StandInControl* stand_in() const { return stand_in_; }
  // Makes the device's context current on this thread, as it is on any that launches kernels.
  void UseDevice() const;
  std::unique_ptr<AllocatorUnderTest> NewAllocator(const Setup& setup) const;

 private:
  const StandInControl* stand_in_ = nullptr;
  int (*set_device_)(int) = nullptr;
  AllocatorUnderTest* (*new_allocator_)(const Setup&) = nullptr;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_LIBRARIES_H_
