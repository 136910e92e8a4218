#include "tidegate/memory/dtype.h"

#include <algorithm>
#include <array>
#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tidegate {
namespace {

struct Row {
  Dtype dtype;
  std::string_view name;
  int bits;
};

constexpr auto kRows = std::to_array<Row>({
    {Dtype::kBool, "BOOL", 8},
    {Dtype::kF4, "F4", 4},
    {Dtype::kF6E2M3, "F6_E2M3", 6},
    {Dtype::kF6E3M2, "F6_E3M2", 6},
    {Dtype::kU8, "U8", 8},
    {Dtype::kI8, "I8", 8},
    {Dtype::kF8E5M2, "F8_E5M2", 8},
    {Dtype::kF8E4M3, "F8_E4M3", 8},
    {Dtype::kF8E8M0, "F8_E8M0", 8},
    {Dtype::kF8E4M3Fnuz, "F8_E4M3FNUZ", 8},
    {Dtype::kF8E5M2Fnuz, "F8_E5M2FNUZ", 8},
    {Dtype::kI16, "I16", 16},
    {Dtype::kU16, "U16", 16},
    {Dtype::kF16, "F16", 16},
    {Dtype::kBf16, "BF16", 16},
    {Dtype::kI32, "I32", 32},
    {Dtype::kU32, "U32", 32},
    {Dtype::kF32, "F32", 32},
    {Dtype::kC64, "C64", 64},
    {Dtype::kF64, "F64", 64},
    {Dtype::kI64, "I64", 64},
    {Dtype::kU64, "U64", 64},
});

static_assert(kRows.size() == static_cast<size_t>(Dtype::kU64) + 1);
static_assert(std::ranges::is_sorted(kRows, {}, &Row::dtype), "a dtype is the index of its row");

}  // namespace

std::string_view DtypeName(Dtype dtype) { return kRows[static_cast<size_t>(dtype)].name; }

std::optional<Dtype> DtypeFromName(std::string_view name) {
  for (const Row& row : kRows) {
    if (row.name == name) return row.dtype;
  }
  return std::nullopt;
}

int BitWidth(Dtype dtype) { return kRows[static_cast<size_t>(dtype)].bits; }

absl::StatusOr<Bytes> ContiguousSize(Dtype dtype, std::span<const int64_t> shape) {
  const auto refuse = [&](std::string_view cause) {
    return absl::InvalidArgumentError(
        absl::StrCat("shape [", absl::StrJoin(shape, ", "), "] of ", DtypeName(dtype), " ", cause));
  };
  // Zero extents are left out of the product, so that even an empty tensor's strides fit.
  int64_t bits = BitWidth(dtype);
  bool empty = false;
  for (const int64_t extent : shape) {
    if (extent < 0) return refuse("has a negative extent");
    empty |= extent == 0;
    if (extent != 0 && __builtin_mul_overflow(bits, extent, &bits)) return refuse("overflows");
  }
  if (empty) return Bytes(0);
  if (bits % 8 != 0) return refuse("is not a whole number of bytes");
  return Bytes(bits / 8);
}

}  // namespace tidegate
