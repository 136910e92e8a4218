// Tidegate's pool on its CUDA backend, with default settings, through the public API.

#ifndef TIDEGATE_BENCH_PEERS_OUR_POOL_H_
#define TIDEGATE_BENCH_PEERS_OUR_POOL_H_

#include <memory>

#include "tidegate/bench/peers/allocator_under_test.h"

namespace tidegate::peers {

std::unique_ptr<AllocatorUnderTest> NewOurPool(const Setup& setup);

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_OUR_POOL_H_
