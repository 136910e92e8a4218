#include "tidegate/embed/internal/boundary.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <exception>
#include <new>

#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/version.h"

namespace tidegate::internal {
namespace {

// The buffer has a fixed size, so that running out of memory can be reported, and so that no
// thread-local destructor ties the library to the threads that have called it.
thread_local std::array<char, 4096> last_error{};

tg_status SaveError(tg_status code, std::string_view message) noexcept {
  size_t length = std::min(message.size(), last_error.size() - 1);
  // Do not cut the message in the middle of a UTF-8 character.
  while (length < message.size() && length > 0 && (message[length] & 0xC0) == 0x80) --length;
  *std::copy_n(message.begin(), length, last_error.begin()) = '\0';
  return code;
}

}  // namespace

tg_status Report(const absl::Status& status) noexcept {
  // The TG_* constants have the same numbers as Abseil's codes.
  switch (const auto code = static_cast<tg_status>(status.code())) {
    case TG_CANCELLED:
    case TG_INVALID_ARGUMENT:
    case TG_TIMEOUT:
    case TG_NOT_FOUND:
    case TG_OUT_OF_MEMORY:
    case TG_FAILED_PRECONDITION:
    case TG_DEVICE_FAILED:
    case TG_OUT_OF_RANGE:
    case TG_UNSUPPORTED:
    case TG_UNAVAILABLE:
    case TG_DATA_LOSS:
      return SaveError(code, status.message());
    default:
      return SaveError(absl::IsAlreadyExists(status) ? TG_FAILED_PRECONDITION : TG_INTERNAL,
                       status.message());
  }
}

tg_status ReportException() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return SaveError(TG_OUT_OF_MEMORY, "the process is out of memory");
  } catch (const std::exception& error) {
    return SaveError(TG_INTERNAL, error.what());
  } catch (...) {
    return SaveError(TG_INTERNAL, "a callback threw an exception");
  }
}

absl::Status IsNull(const char* name) {
  return absl::InvalidArgumentError(absl::StrCat(name, " is null"));
}

absl::StatusOr<absl::Duration> TimeoutOf(double seconds) {
  if (std::isnan(seconds)) return absl::InvalidArgumentError("the timeout is not a number");
  return seconds < 0 ? absl::InfiniteDuration() : absl::Seconds(seconds);
}

absl::Status CheckConstant(int32_t value, int32_t last, const char* name) {
  if (value >= 0 && value <= last) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", which Tidegate ", kVersion, " does not know"));
}

absl::Status CheckStructSize(size_t given, size_t known, const char* name) {
  if (given == 0 || given % sizeof(size_t) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("struct_size is ", given, ". Set it to sizeof(", name, ")."));
  }
  if (given <= known) return absl::OkStatus();
  return absl::UnimplementedError(absl::StrCat(name, " has ", given, " bytes, but ", known,
                                               " in Tidegate ", kVersion,
                                               ". It is from a newer header: update the library."));
}

}  // namespace tidegate::internal

// kVersion is a literal, and so ends in a null.
const char* tg_version() {
  return tidegate::kVersion.data();
}  // NOLINT(bugprone-suspicious-stringview-data-usage)

const char* tg_last_error() { return tidegate::internal::last_error.data(); }

tg_status tg_parse_size(const char* text, uint64_t* bytes) {
  return tidegate::internal::Guard(bytes, [&]() -> absl::StatusOr<uint64_t> {
    TG_RETURN_IF_ERROR(tidegate::internal::NotNull(text, "the text"));
    TG_ASSIGN_OR_RETURN(const tidegate::Bytes size, tidegate::Bytes::Parse(text));
    return size.count();
  });
}
