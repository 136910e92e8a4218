// Writes a history in the JSON form of Chrome's trace events, which Perfetto opens.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_CHROME_JSON_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_CHROME_JSON_H_

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tidegate/device/trace/internal/history.h"

namespace tidegate::internal::trace {

using TextSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Gives `sink` the text in pieces, and stops at its first error.
absl::Status WriteChromeJson(const History& history, TextSink sink);

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_CHROME_JSON_H_
