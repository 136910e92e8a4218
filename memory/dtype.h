// The types of tensor elements: every one that the safetensors format defines.
//
// Sizes are in bits, because three of them are packed more tightly than one to a byte. The
// functions read a constant table, so any thread may call them.

#ifndef TIDEGATE_MEMORY_DTYPE_H_
#define TIDEGATE_MEMORY_DTYPE_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate {

enum class Dtype : uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBf16,
  kI32,
  kU32,
  kF32,
  // A complex number of two 32-bit parts.
  kC64,
  kF64,
  kI64,
  kU64,
};

// Returns the name as safetensors spells it, such as "BF16" or "F8_E4M3".
std::string_view DtypeName(Dtype dtype);
std::optional<Dtype> DtypeFromName(std::string_view name);

int BitWidth(Dtype dtype);

// The size of a contiguous tensor. kInvalidArgument if an extent is negative, if the size
// overflows, or if the last element ends inside a byte.
absl::StatusOr<Bytes> ContiguousSize(Dtype dtype, std::span<const int64_t> shape);

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_DTYPE_H_
