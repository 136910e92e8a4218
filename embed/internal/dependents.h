// Counts the handles that must be closed before some other can be. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_
#define TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"

namespace tidegate::internal {

class Dependents {
 public:
  // It counts for as long as it lives.
  using Tie = std::shared_ptr<const void>;

  Tie Add() const { return count_; }

  // Closing waits, and the caller takes it that nothing goes on afterwards. So a close that would
  // have to be put off is refused.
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
  Tie count_ = std::make_shared<char>();
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_DEPENDENTS_H_
