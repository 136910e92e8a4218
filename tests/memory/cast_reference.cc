#include "tidegate/tests/memory/cast_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

struct Format {
  explicit Format(Dtype dtype)
      : width(BitWidth(dtype)),
        exponent_bits(dtype == Dtype::kF16 ? 5 : 8),
        fraction_bits(width - 1 - exponent_bits) {}

  uint32_t sign() const { return 1U << (width - 1); }
  uint32_t infinity() const { return ((1U << exponent_bits) - 1) << fraction_bits; }

  // It takes infinity for the next power of two, which is how IEEE 754 defines overflow.
  double Value(uint32_t magnitude) const {
    const auto exponent = static_cast<int>(magnitude >> fraction_bits);
    const uint32_t one = 1U << fraction_bits;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    return std::ldexp(magnitude % one + (exponent > 0 ? one : 0),
                      std::max(exponent, 1) - bias - fraction_bits);
  }

  uint32_t Nearest(double value) const {
    uint32_t below = 0;
    uint32_t above = infinity();
    while (above - below > 1) {
      const uint32_t middle = below + (above - below) / 2;
      (Value(middle) <= value ? below : above) = middle;
    }
    const double tie = (Value(below) + Value(above)) / 2;
    return value < tie || (value == tie && below % 2 == 0) ? below : above;
  }

  int width;
  int exponent_bits;
  int fraction_bits;
};

std::vector<uint32_t> Inputs(Dtype to, Dtype from) {
  std::vector<uint32_t> inputs;
  inputs.reserve(1 << 19);
  for (uint32_t i = 0; i < 65'536; ++i) inputs.push_back(from == Dtype::kF32 ? i * 65'537 : i);
  if (from != Dtype::kF32) return inputs;
  const Format target(to);
  for (uint32_t i = 0; i < target.infinity(); ++i) {
    for (const double value : {target.Value(i), (target.Value(i) + target.Value(i + 1)) / 2}) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
      inputs.insert(inputs.end(), {bits - 1, bits, bits + 1, bits | 1U << 31});
    }
  }
  inputs.insert(inputs.end(), {0x7f7fffff, 0x7f800000, 0xff800000, 0x7f800001, 0xff800001});
  return inputs;
}

HostTensor Pack(Dtype dtype, const std::vector<uint32_t>& bits) {
  const Shape shape = {std::ssize(bits)};
  if (dtype == Dtype::kF32) return Must(HostTensor::Adopt(dtype, shape, bits));
  return Must(HostTensor::Adopt(dtype, shape, std::vector<uint16_t>(bits.begin(), bits.end())));
}

uint32_t BitsAt(const HostTensor& tensor, int64_t index) {
  const int width = BitWidth(tensor.dtype()) / 8;
  uint32_t bits = 0;
  std::memcpy(&bits, &tensor.bytes()[index * width], width);
  return bits;
}

std::vector<CastCase> MakeCases() {
  std::vector<CastCase> cases;
  for (const Dtype from : {Dtype::kF32, Dtype::kF16, Dtype::kBf16}) {
    for (const Dtype to : {Dtype::kF32, Dtype::kF16, Dtype::kBf16}) {
      if (to == from) continue;
      std::vector<uint32_t> bits = Inputs(to, from);
      const HostTensor input = Pack(from, bits);
      for (uint32_t& element : bits) element = ReferenceCast(to, from, element);
      cases.push_back({input, Pack(to, bits)});
    }
  }
  return cases;
}

}  // namespace

uint32_t ReferenceCast(Dtype to, Dtype from, uint32_t bits) {
  const Format source(from);
  const Format target(to);
  const uint32_t sign = (bits & source.sign()) != 0 ? target.sign() : 0;
  const uint32_t magnitude = bits & ~source.sign();
  if (magnitude < source.infinity()) return sign | target.Nearest(source.Value(magnitude));
  if (magnitude == source.infinity()) return sign | target.infinity();
  const uint32_t payload = magnitude << (32 - source.fraction_bits) | 1U << 31;
  return sign | target.infinity() | payload >> (32 - target.fraction_bits);
}

testing::AssertionResult CastCase::Matches(const HostTensor& actual) const {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    return testing::AssertionFailure() << "the dtype or the shape differs";
  }
  for (int64_t i = 0, count = expected.element_count(); i < count; ++i) {
    if (BitsAt(actual, i) == BitsAt(expected, i)) continue;
    return testing::AssertionFailure() << DtypeName(input.dtype()) << " bits " << BitsAt(input, i)
                                       << " became " << DtypeName(actual.dtype()) << " bits "
                                       << BitsAt(actual, i) << ", not " << BitsAt(expected, i);
  }
  return testing::AssertionSuccess();
}

const std::vector<CastCase>& CastCases() {
  static const std::vector<CastCase> cases = MakeCases();
  return cases;
}

}  // namespace tidegate::test
