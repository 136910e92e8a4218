// What every function of the C interface does on entry and exit: it turns statuses and exceptions
// into codes, checks for null pointers, and copies structs whose size depends on the caller's
// header.

#ifndef TIDEGATE_EMBED_INTERNAL_BOUNDARY_H_
#define TIDEGATE_EMBED_INTERNAL_BOUNDARY_H_

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/tidegate.h"

namespace tidegate::internal {

// Saves the message for tg_last_error(), and returns the code. REQUIRES: `status` is an error.
tg_status Report(const absl::Status& status) noexcept;
// The same for the current exception. Call it only in a catch block.
tg_status ReportException() noexcept;

// Runs the body of a C function, and turns its status or exception into a tg_status.
template <typename Body>
[[gnu::always_inline]] inline tg_status Guard(Body body) noexcept {
  try {
    const absl::Status status = body();
    return status.ok() ? TG_OK : Report(status);
  } catch (...) {
    return ReportException();
  }
}

absl::Status IsNull(const char* name);

template <typename T>
absl::Status NotNull(const T* pointer, const char* name) {
  return pointer != nullptr ? absl::OkStatus() : IsNull(name);
}

// Guard() for a function with one result, which `body` returns as a StatusOr.
template <typename T, typename Body>
[[gnu::always_inline]] inline tg_status Guard(T* result, Body body) noexcept {
  return Guard([&]() -> absl::Status {
    TG_RETURN_IF_ERROR(NotNull(result, "the pointer for the result"));
    *result = {};
    TG_ASSIGN_OR_RETURN(*result, body());
    return absl::OkStatus();
  });
}

template <typename T>
absl::StatusOr<std::span<T>> SpanOf(T* first, size_t count, const char* name) {
  if (count > 0) TG_RETURN_IF_ERROR(NotNull(first, name));
  return std::span(first, count);
}

inline std::string_view TextOf(const char* text, std::string_view otherwise = {}) {
  return text != nullptr ? text : otherwise;
}

// Converts a limit from the C interface, where 0 means no limit.
inline Bytes LimitOf(uint64_t bytes) {
  return bytes == 0 ? Bytes::Unlimited() : std::min(Bytes(bytes), Bytes::Unlimited());
}

absl::StatusOr<absl::Duration> TimeoutOf(double seconds);
// Checks that `value` is one of an enum's constants, which run from 0 to `last`.
absl::Status CheckConstant(int32_t value, int32_t last, const char* name);

absl::Status CheckStructSize(size_t given, size_t known, const char* name);

// Copies a struct from the caller. Fields that the caller's older header lacks are zero, and so are
// all fields for a null pointer.
template <typename Struct>
absl::StatusOr<Struct> ReadStruct(const Struct* given, const char* name) {
  Struct whole{};
  if (given == nullptr) return whole;
  TG_RETURN_IF_ERROR(CheckStructSize(given->struct_size, sizeof(Struct), name));
  std::memcpy(&whole, given, given->struct_size);
  return whole;
}

// Copies a struct to the caller, leaving out the fields that the caller's header lacks.
template <typename Struct>
absl::Status WriteStruct(Struct whole, Struct* to, const char* name) {
  TG_RETURN_IF_ERROR(NotNull(to, name));
  TG_RETURN_IF_ERROR(CheckStructSize(to->struct_size, sizeof(Struct), name));
  whole.struct_size = to->struct_size;
  std::memcpy(to, &whole, whole.struct_size);
  return absl::OkStatus();
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_BOUNDARY_H_
