// What a cast must give, worked out from the numbers that the bits stand for. It shares no method
// with the library's casts.

#ifndef TIDEGATE_TESTS_MEMORY_CAST_REFERENCE_H_
#define TIDEGATE_TESTS_MEMORY_CAST_REFERENCE_H_

#include <cstdint>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/memory/host_tensor.h"

namespace tidegate::test {

uint32_t ReferenceCast(Dtype to, Dtype from, uint32_t bits);

struct CastCase {
  HostTensor input;
  HostTensor expected;

  // Names the first element that differs.
  testing::AssertionResult Matches(const HostTensor& actual) const;
};

// One for each pair of dtypes. A 16-bit input takes all 65,536 values. F32 takes each value of the
// target, each point halfway between two, the neighbours of all those, and a spread of the rest.
const std::vector<CastCase>& CastCases();

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_MEMORY_CAST_REFERENCE_H_
