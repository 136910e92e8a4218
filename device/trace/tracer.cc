#include "tidegate/device/trace/tracer.h"

#include <span>
#include <string_view>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/device/trace/internal/chrome_json.h"
#include "tidegate/device/trace/internal/recording.h"
#include "tidegate/device/trace/internal/snapshot.h"
#include "tidegate/device/trace/internal/tracing_backend.h"
#include "tidegate/io/atomic_file.h"

namespace tidegate {
namespace {

using internal::trace::History;
using internal::trace::Recording;
using internal::trace::TextSink;

absl::Status Write(const Recording& recording, const TraceOptions& options, const std::string& path,
                   absl::FunctionRef<absl::Status(const History&, TextSink)> format) {
  if (path.empty() || path.find('\0') != std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat(internal::Quote(path), " is not a file's name"));
  }
  TG_ASSIGN_OR_RETURN(const History history, recording.Read());
  internal::AtomicFile file(path);
  absl::Status status = file.Open();
  if (status.ok()) {
    status = format(history, [&](std::string_view text) {
      return file.Append(std::as_bytes(std::span(text)));
    });
  }
  if (status.ok()) status = file.Commit();
  if (!status.ok()) return WithContext(status, internal::Quote(path));
  if (history.stopped && options.warn) {
    options.warn(absl::StrCat(
        internal::Quote(path), " ends after ",
        absl::FormatDuration(absl::Trunc(*history.stopped, absl::Milliseconds(1))),
        ", when the tracer reached its limit of ", options.limit, ". Trace a shorter run."));
  }
  return absl::OkStatus();
}

}  // namespace

Tracer::Tracer(TraceOptions options)
    : recording_(Recording::Create(options.limit)), options_(std::move(options)) {}

std::shared_ptr<Backend> Tracer::Wrap(std::shared_ptr<Backend> inner) const {
  return internal::trace::NewTracingBackend(std::move(inner), recording_);
}

absl::Status Tracer::WriteTrace(const std::string& path) const {
  return Write(*recording_, options_, path, internal::trace::WriteChromeJson);
}

absl::Status Tracer::WriteSnapshot(const std::string& path) const {
  return Write(*recording_, options_, path, [](const History& history, TextSink sink) {
    return sink(internal::SnapshotOf(history.memory));
  });
}

}  // namespace tidegate
