// The kernel that copies strided elements and casts them, and the arithmetic of one cast.
//
// It uses integers alone, so no rounding mode or flush-to-zero setting changes a result.

#ifndef TIDEGATE_MEMORY_KERNELS_CONVERT_BODY_H_
#define TIDEGATE_MEMORY_KERNELS_CONVERT_BODY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tidegate/device/cuda/kernel_body.h"

namespace tidegate::internal {

// Each format converts its bits to and from those of an F32, which holds the others exactly.
struct F32Format {
  using Bits = uint32_t;
  static constexpr uint32_t kInfinity = 0x7f800000;
  static constexpr uint32_t kQuiet = 0x00400000;

  static TG_HOST_DEVICE bool IsNan(uint32_t x) { return (x & 0x7fffffff) > kInfinity; }
  static TG_HOST_DEVICE uint32_t Widen(Bits x) { return x; }
  static TG_HOST_DEVICE Bits Narrow(uint32_t x) { return IsNan(x) ? x | kQuiet : x; }
};

// x / 2^shift, to nearest even. A carry out of a fraction steps its exponent, as it should.
TG_HOST_DEVICE uint32_t ShiftRounding(uint32_t x, uint32_t shift) {
  return (x + (1U << (shift - 1)) - 1 + (x >> shift & 1)) >> shift;
}

struct Bf16Format {
  using Bits = uint16_t;

  static TG_HOST_DEVICE uint32_t Widen(Bits x) { return uint32_t{x} << 16; }
  static TG_HOST_DEVICE Bits Narrow(uint32_t x) {
    return static_cast<Bits>(F32Format::IsNan(x) ? (x | F32Format::kQuiet) >> 16
                                                 : ShiftRounding(x, 16));
  }
};

struct F16Format {
  using Bits = uint16_t;
  // The difference between the two formats' exponent biases.
  static constexpr uint32_t kBias = 127 - 15;

  static TG_HOST_DEVICE uint32_t Widen(Bits x) {
    const uint32_t sign = (x & 0x8000U) << 16;
    uint32_t rest = x & 0x7fffU;
    if (rest == 0) return sign;
    if (rest >= 0x7c00) return sign | F32Format::kInfinity | rest << 13;
    uint32_t bias = kBias;
    for (; rest < 0x400; rest <<= 1) --bias;  // A subnormal becomes normal.
    return sign | ((rest << 13) + (bias << 23));
  }

  static TG_HOST_DEVICE Bits Narrow(uint32_t x) {
    return static_cast<Bits>((x >> 16 & 0x8000) | NarrowMagnitude(x & 0x7fffffff));
  }

  static TG_HOST_DEVICE uint32_t NarrowMagnitude(uint32_t x) {
    const uint32_t exponent = x >> 23;
    if (F32Format::IsNan(x)) return 0x7e00 | (x >> 13 & 0x1ff);
    if (exponent >= kBias + 31) return 0x7c00;
    if (exponent > kBias) return ShiftRounding(x - (kBias << 23), 13);
    // Below half of the smallest subnormal.
    if (exponent < kBias - 10) return 0;
    return ShiftRounding((x & 0x7fffff) | 0x800000, kBias + 14 - exponent);
  }
};

// What happens to an element. Copies are named for their bytes.
enum class Conversion : uint8_t {
  kCopy1,
  kCopy2,
  kCopy4,
  kCopy8,
  kF32ToF16,
  kF32ToBf16,
  kF16ToF32,
  kF16ToBf16,
  kBf16ToF32,
  kBf16ToF16,
};

template <typename Bits>
struct CopyOf {
  using From = Bits;
  using To = Bits;
  static TG_HOST_DEVICE To Apply(From x) { return x; }
};

template <typename FromFormat, typename ToFormat>
struct CastOf {
  using From = FromFormat::Bits;
  using To = ToFormat::Bits;
  static TG_HOST_DEVICE To Apply(From x) { return ToFormat::Narrow(FromFormat::Widen(x)); }
};

// Calls `visit` with the conversion's CopyOf or CastOf, so that a loop has no switch inside it.
template <typename Visitor>
TG_HOST_DEVICE void Visit(Conversion conversion, const Visitor& visit) {
  switch (conversion) {
    case Conversion::kCopy1:
      return visit(CopyOf<uint8_t>());
    case Conversion::kCopy2:
      return visit(CopyOf<uint16_t>());
    case Conversion::kCopy4:
      return visit(CopyOf<uint32_t>());
    case Conversion::kCopy8:
      return visit(CopyOf<uint64_t>());
    case Conversion::kF32ToF16:
      return visit(CastOf<F32Format, F16Format>());
    case Conversion::kF32ToBf16:
      return visit(CastOf<F32Format, Bf16Format>());
    case Conversion::kF16ToF32:
      return visit(CastOf<F16Format, F32Format>());
    case Conversion::kF16ToBf16:
      return visit(CastOf<F16Format, Bf16Format>());
    case Conversion::kBf16ToF32:
      return visit(CastOf<Bf16Format, F32Format>());
    case Conversion::kBf16ToF16:
      return visit(CastOf<Bf16Format, F16Format>());
  }
}

// A GPU needs its elements aligned. The processor reads them from files, where they may not be.
template <typename Op>
TG_HOST_DEVICE void ConvertOne(std::byte* to, const std::byte* from) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<typename Op::To*>(to) =
      Op::Apply(*reinterpret_cast<const typename Op::From*>(from));
#else
  typename Op::From source;
  std::memcpy(&source, from, sizeof(source));
  const typename Op::To result = Op::Apply(source);
  std::memcpy(to, &result, sizeof(result));
#endif
}

// Strides are in bytes.
struct ConvertAxis {
  uint64_t extent;
  uint64_t to_stride;
  uint64_t from_stride;
};

struct ConvertParameters {
  static constexpr uint32_t kMostAxes = 6;

  std::byte* to;
  const std::byte* from;
  // The product of the extents.
  uint64_t count;
  // Innermost first.
  std::array<ConvertAxis, kMostAxes> axes;
  // At least 1.
  uint32_t rank;
  Conversion conversion;
};

struct ConvertAddresses {
  std::byte* to;
  const std::byte* from;
};

TG_HOST_DEVICE ConvertAddresses Locate(const ConvertParameters& p, uint64_t index) {
  ConvertAddresses at = {p.to, p.from};
  // A fixed bound lets nvcc unroll it. The last axis needs no division.
  for (uint32_t i = 0; i < ConvertParameters::kMostAxes; ++i) {
    const ConvertAxis& axis = p.axes[i];
    const bool last = i + 1 == p.rank;
    const uint64_t step = last ? index : index % axis.extent;
    at.to += step * axis.to_stride;
    at.from += step * axis.from_stride;
    if (last) break;
    index /= axis.extent;
  }
  return at;
}

inline constexpr uint64_t kConvertedAtOnce = 8;

// Converts as many elements as it can in wide accesses, which needs both sides to be dense and
// aligned. Returns how many that is for all threads together.
template <typename Op>
TG_HOST_DEVICE uint64_t ConvertPacks(const ConvertParameters& p, uint64_t thread,
                                     uint64_t threads) {
  using From = Pack<typename Op::From, kConvertedAtOnce>;
  using To = Pack<typename Op::To, kConvertedAtOnce>;
  if (p.rank != 1 || p.axes[0].from_stride != sizeof(typename Op::From) ||
      p.axes[0].to_stride != sizeof(typename Op::To) || !From::IsAligned(p.from) ||
      !To::IsAligned(p.to))
    return 0;
  const uint64_t packs = p.count / kConvertedAtOnce;
  for (uint64_t i = thread; i < packs; i += threads) {
    const From from = From::Load(p.from + i * sizeof(From));
    To to;
    for (uint64_t j = 0; j < kConvertedAtOnce; ++j) to.items[j] = Op::Apply(from.items[j]);
    to.Store(p.to + i * sizeof(To));
  }
  return packs * kConvertedAtOnce;
}

TG_HOST_DEVICE void ConvertBody(const ConvertParameters& p, uint64_t thread, uint64_t threads) {
  Visit(p.conversion, [&](auto op) {
    const uint64_t done = ConvertPacks<decltype(op)>(p, thread, threads);
    for (uint64_t i = done + thread; i < p.count; i += threads) {
      const ConvertAddresses at = Locate(p, i);
      ConvertOne<decltype(op)>(at.to, at.from);
    }
  });
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_KERNELS_CONVERT_BODY_H_
