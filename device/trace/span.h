// Labels part of the timeline: the work submitted to a stream while the span exists or, with no
// stream, what the calling thread does meanwhile.
//
// With no tracer a span costs one virtual call. The backend and the stream must outlive the span.

#ifndef TIDEGATE_DEVICE_TRACE_SPAN_H_
#define TIDEGATE_DEVICE_TRACE_SPAN_H_

#include <optional>
#include <string>
#include <string_view>

#include "tidegate/device/backend.h"

namespace tidegate {

class TraceSpan {
 public:
  // If `awaited` is set, the span is drawn as a wait, with an arrow from the transfer that filled
  // that address.
  TraceSpan(Backend& backend, std::optional<StreamHandle> stream, std::string_view label,
            const void* awaited = nullptr)
      : awaited_(awaited) {
    if (!backend.wants_annotations()) return;
    backend_ = &backend;
    stream_ = stream;
    label_ = label;
    backend.Notify({Notice::What::kBegin, stream_, label_});
  }
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan() {
    if (backend_ != nullptr)
      backend_->Notify(
          {.what = Notice::What::kEnd, .stream = stream_, .label = label_, .address = awaited_});
  }

 private:
  // Null if the backend wants no annotations.
  Backend* backend_ = nullptr;
  std::optional<StreamHandle> stream_;
  std::string label_;
  const void* awaited_;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_TRACE_SPAN_H_
