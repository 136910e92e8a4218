// The wrapper through which a recording sees a backend.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_TRACING_BACKEND_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_TRACING_BACKEND_H_

#include <memory>

#include "tidegate/device/backend.h"
#include "tidegate/device/trace/internal/recording.h"

namespace tidegate::internal::trace {

std::shared_ptr<Backend> NewTracingBackend(std::shared_ptr<Backend> inner,
                                           std::shared_ptr<Recording> recording);

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_TRACING_BACKEND_H_
