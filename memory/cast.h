// Casts among F32, F16 and BF16 on the host, at about the speed of memory.
//
// They round to nearest even, keep subnormals, overflow to infinity, and turn a NaN into a quiet
// one with the same sign and leading payload. Every processor and device gives the same bits. The
// vector instructions are chosen at run time. Thread-safe.

#ifndef TIDEGATE_MEMORY_CAST_H_
#define TIDEGATE_MEMORY_CAST_H_

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "tidegate/memory/dtype.h"

namespace tidegate {

// True for two of F32, F16 and BF16, and for any dtype and itself.
bool CanCast(Dtype to, Dtype from);

// The spans need no alignment. kInvalidArgument if they overlap, if they hold different numbers of
// elements, or unless CanCast().
absl::Status Cast(Dtype to_dtype, std::span<std::byte> to, Dtype from_dtype,
                  std::span<const std::byte> from);

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_CAST_H_
