#include "tidegate/memory/kernels/convert_run.h"

#include <cstdint>
#include <cstring>

// Highway compiles this file once for each instruction set. Three keep that quick: AVX-512, AVX2,
// and for older processors, which have no F16 instructions, the kernel's own arithmetic.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "memory/kernels/convert_run.cc"
#include "hwy/foreach_target.h"
// Highway requires these includes to come after foreach_target.h.
#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tidegate::internal::HWY_NAMESPACE {
namespace {

template <typename Op>
void OneByOne(std::byte* to, const std::byte* from, size_t begin, size_t end) {
  for (size_t i = begin; i < end; ++i) {
    ConvertOne<Op>(to + i * sizeof(typename Op::To), from + i * sizeof(typename Op::From));
  }
}

#if HWY_TARGET <= HWY_AVX2

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<uint8_t> kBytes;
constexpr hn::ScalableTag<uint16_t> kU16;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<float> kF32;
constexpr hn::Half<decltype(kBytes)> kHalfBytes;
constexpr hn::Rebind<uint16_t, decltype(kF32)> kHalfU16;
constexpr hn::Rebind<hwy::float16_t, decltype(kF32)> kHalfF16;
constexpr size_t kVectorBytes = hn::MaxLanes(kBytes);
constexpr size_t kFloats = hn::MaxLanes(kF32);

using Floats = hn::Vec<decltype(kF32)>;

// Everything is loaded as bytes, which need no alignment.
HWY_INLINE Floats Load(F32Format /*format*/, const uint8_t* from) {
  return hn::BitCast(kF32, hn::LoadU(kBytes, from));
}
HWY_INLINE Floats Load(F16Format /*format*/, const uint8_t* from) {
  return hn::PromoteTo(kF32, hn::BitCast(kHalfF16, hn::LoadU(kHalfBytes, from)));
}
HWY_INLINE Floats Load(Bf16Format /*format*/, const uint8_t* from) {
  const auto bits = hn::PromoteTo(kU32, hn::BitCast(kHalfU16, hn::LoadU(kHalfBytes, from)));
  return hn::BitCast(kF32, hn::ShiftLeft<16>(bits));
}

template <bool kUncached, typename Vector>
HWY_INLINE void Put(Vector vector, uint8_t* to) {
  if constexpr (kUncached) {
    hn::Stream(hn::BitCast(kBytes, vector), kBytes, to);
  } else {
    hn::StoreU(hn::BitCast(kBytes, vector), kBytes, to);
  }
}

// Returns `otherwise`, except that a lane in which `x` is a NaN gets that NaN, made quiet.
HWY_INLINE auto QuietNanOr(Floats x, hn::Vec<decltype(kU32)> otherwise) {
  return hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(x)),
                        hn::Or(hn::BitCast(kU32, x), hn::Set(kU32, F32Format::kQuiet)), otherwise);
}

// The result is the upper half of each lane.
HWY_INLINE auto RoundToBf16(Floats x) {
  const auto bits = hn::BitCast(kU32, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
  return hn::BitCast(kU16, QuietNanOr(x, hn::Add(hn::Add(bits, odd), hn::Set(kU32, 0x7fff))));
}

// Converts two vectors at a time, which together fill one vector of 16-bit elements.
template <bool kUncached>
HWY_INLINE void Store(F32Format /*format*/, Floats low, Floats high, uint8_t* to) {
  Put<kUncached>(QuietNanOr(low, hn::BitCast(kU32, low)), to);
  Put<kUncached>(QuietNanOr(high, hn::BitCast(kU32, high)), to + kVectorBytes);
}
template <bool kUncached>
HWY_INLINE void Store(F16Format /*format*/, Floats low, Floats high, uint8_t* to) {
  Put<kUncached>(hn::Combine(kU16, hn::BitCast(kHalfU16, hn::DemoteTo(kHalfF16, high)),
                             hn::BitCast(kHalfU16, hn::DemoteTo(kHalfF16, low))),
                 to);
}
template <bool kUncached>
HWY_INLINE void Store(Bf16Format /*format*/, Floats low, Floats high, uint8_t* to) {
  Put<kUncached>(hn::ConcatOdd(kU16, RoundToBf16(high), RoundToBf16(low)), to);
}

// Returns the index of the first element that is left unconverted.
template <bool kUncached, typename From, typename To>
size_t Vectors(std::byte* to, const std::byte* from, size_t i, size_t count) {
  constexpr size_t kFromBytes = sizeof(typename From::Bits);
  for (; i + 2 * kFloats <= count; i += 2 * kFloats) {
    const auto* source = reinterpret_cast<const uint8_t*>(from + i * kFromBytes);
    Store<kUncached>(To(), Load(From(), source), Load(From(), source + kFloats * kFromBytes),
                     reinterpret_cast<uint8_t*>(to + i * sizeof(typename To::Bits)));
  }
  return i;
}

template <typename From, typename To>
void Run(CastOf<From, To> /*op*/, std::byte* to, const std::byte* from, size_t count) {
  constexpr size_t kToBytes = sizeof(typename To::Bits);
  // Stores that bypass the cache need alignment, and are quickest when they fill its lines.
  constexpr size_t kLine = 64;
  const size_t to_next_line = -reinterpret_cast<uintptr_t>(to) % kLine;
  size_t done = 0;
  if (count * kToBytes >= kUncachedResultBytes && to_next_line % kToBytes == 0) {
    OneByOne<CastOf<From, To>>(to, from, 0, to_next_line / kToBytes);
    done = Vectors<true, From, To>(to, from, to_next_line / kToBytes, count);
    hwy::FlushStream();
  } else {
    done = Vectors<false, From, To>(to, from, 0, count);
  }
  OneByOne<CastOf<From, To>>(to, from, done, count);
}

#else

template <typename From, typename To>
void Run(CastOf<From, To> /*op*/, std::byte* to, const std::byte* from, size_t count) {
  OneByOne<CastOf<From, To>>(to, from, 0, count);
}

#endif

template <typename Bits>
void Run(CopyOf<Bits> /*op*/, std::byte* to, const std::byte* from, size_t count) {
  std::memcpy(to, from, count * sizeof(Bits));
}

void RunForTarget(Conversion conversion, std::byte* to, const std::byte* from, size_t count) {
  Visit(conversion, [&](auto op) { Run(op, to, from, count); });
}

}  // namespace
}  // namespace tidegate::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidegate::internal {

HWY_EXPORT(RunForTarget);

void ConvertRun(Conversion conversion, std::byte* to, const std::byte* from, size_t count) {
  HWY_DYNAMIC_DISPATCH(RunForTarget)(conversion, to, from, count);
}

}  // namespace tidegate::internal
#endif
