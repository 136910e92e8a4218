// A seeded random generator whose results are the same in every process and with every standard
// library. Neither Abseil's generators nor the standard distributions promise that.
// Thread-compatible.

#ifndef TIDEGATE_DEVICE_SIM_INTERNAL_SPLIT_MIX_H_
#define TIDEGATE_DEVICE_SIM_INTERNAL_SPLIT_MIX_H_

#include <cstdint>

namespace tidegate::internal {

// Neighbouring seeds give unrelated sequences.
class SplitMix64 {
 public:
  explicit SplitMix64(uint64_t seed) : state_(seed) {}

  uint64_t Next() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }

  // REQUIRES: bound > 0.
  uint32_t Below(uint32_t bound) { return ((Next() >> 32) * bound) >> 32; }
  bool OneIn(uint32_t n) { return Below(n) == 0; }

 private:
  uint64_t state_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_SPLIT_MIX_H_
