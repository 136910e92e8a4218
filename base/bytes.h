// A count of bytes, as a type of its own so that it cannot be mixed up with a count of elements.
//
// It costs what a uint64_t costs, and like one it does not check for overflow. Thread-compatible.

#ifndef TIDEGATE_BASE_BYTES_H_
#define TIDEGATE_BASE_BYTES_H_

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <limits>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tidegate {

class Bytes {
 public:
  constexpr Bytes() = default;
  constexpr explicit Bytes(uint64_t count) : count_(count) {}

  // Stands for "no limit". Adding any real size to it does not overflow.
  static constexpr Bytes Unlimited() { return Bytes(std::numeric_limits<int64_t>::max()); }

  // Reads "96MiB", "1.5GB", "2g" or a plain count, in any letter case. KB, MB, GB and TB are
  // powers of 1000; KiB, MiB, GiB, TiB and the single letters are powers of 1024.
  static absl::StatusOr<Bytes> Parse(std::string_view text);

  constexpr uint64_t count() const { return count_; }

  // Formats the size as "512 B", "72 MiB" or "1.51 GiB". It rounds up, so a budget that is copied
  // from an error message is always enough.
  std::string ToString() const;

  constexpr Bytes& operator+=(Bytes other) { return *this = *this + other; }
  constexpr Bytes& operator-=(Bytes other) { return *this = *this - other; }
  friend constexpr Bytes operator+(Bytes a, Bytes b) { return Bytes(a.count_ + b.count_); }
  friend constexpr Bytes operator-(Bytes a, Bytes b) { return Bytes(a.count_ - b.count_); }
  friend constexpr Bytes operator*(Bytes a, uint64_t n) { return Bytes(a.count_ * n); }
  friend constexpr Bytes operator*(uint64_t n, Bytes a) { return a * n; }
  friend constexpr Bytes operator/(Bytes a, uint64_t n) { return Bytes(a.count_ / n); }
  friend constexpr uint64_t operator/(Bytes a, Bytes b) { return a.count_ / b.count_; }
  friend constexpr Bytes operator%(Bytes a, Bytes b) { return Bytes(a.count_ % b.count_); }
  friend constexpr std::strong_ordering operator<=>(Bytes, Bytes) = default;

  friend std::ostream& operator<<(std::ostream& out, Bytes bytes);
  template <typename Sink>
  friend void AbslStringify(Sink& sink, Bytes bytes) {
    sink.Append(bytes.ToString());
  }

 private:
  uint64_t count_ = 0;
};

constexpr Bytes RoundDown(Bytes size, Bytes unit) { return size - size % unit; }
constexpr Bytes RoundUp(Bytes size, Bytes unit) { return RoundDown(size + unit - Bytes(1), unit); }
// By how much `amount` exceeds `allowed`, or zero if it does not.
constexpr Bytes Excess(Bytes amount, Bytes allowed) {
  return amount > allowed ? amount - allowed : Bytes();
}

inline namespace literals {
// NOLINTBEGIN(google-runtime-int): the language fixes the type of a literal's argument.
constexpr Bytes operator""_B(unsigned long long n) { return Bytes(n); }
constexpr Bytes operator""_KiB(unsigned long long n) { return Bytes(n << 10); }
constexpr Bytes operator""_MiB(unsigned long long n) { return Bytes(n << 20); }
constexpr Bytes operator""_GiB(unsigned long long n) { return Bytes(n << 30); }
// NOLINTEND(google-runtime-int)
}  // namespace literals

}  // namespace tidegate

#endif  // TIDEGATE_BASE_BYTES_H_
