// Counts the open handles that depend on another handle, such as a runtime's graphs, so that it is
// not closed before them. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_
#define TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"

namespace tidegate::internal {

class Dependents {
 public:
  // A dependent is counted for as long as it holds its token.
  using Token = std::shared_ptr<const void>;

  Token Add() const { return count_; }

  // Returns an error if a dependent is still open, or if the caller is a callback. A close cannot
  // be put off instead, because callers rely on nothing running after it returns.
  absl::Status CheckClosable(const char* kind, const char* dependents) const {
    if (CallbackScope::active()) {
      return absl::FailedPreconditionError(
          absl::StrCat("a callback may not close the ", kind, ", because that waits"));
    }
    if (count_.use_count() == 1) return absl::OkStatus();
    return absl::FailedPreconditionError(
        absl::StrCat("the ", kind, " still has open ", dependents, ". Close those first."));
  }

 private:
  Token count_ = std::make_shared<char>();
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_
