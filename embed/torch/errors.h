// Converts the C interface's statuses into PyTorch's exceptions, and exceptions into the messages
// that the extension's functions return.

#ifndef TIDEGATE_EMBED_TORCH_ERRORS_H_
#define TIDEGATE_EMBED_TORCH_ERRORS_H_

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "tidegate/tidegate.h"

namespace tidegate::pytorch {

// The status behind the calling thread's last MessageOfFailure(), or TG_OK if it was no call's.
inline thread_local tg_status failed_status = TG_OK;

inline void Check(tg_status status) {
  if (status == TG_OK) return;
  failed_status = status;
  TORCH_CHECK(false, "Tidegate: ", tg_last_error());
}

// Runs the body of an exported function. Returns null, or the message of the exception that it
// threw.
template <typename Body>
const char* MessageOfFailure(Body body) {
  thread_local std::string message;
  failed_status = TG_OK;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_ERRORS_H_
