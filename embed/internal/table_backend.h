// A Backend over a table of the caller's C functions. It cannot map memory, and has no timed
// events. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_TABLE_BACKEND_H_
#define TIDEGATE_EMBED_INTERNAL_TABLE_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tidegate/device/backend.h"
#include "tidegate/tidegate.h"

namespace tidegate::internal {

class TableBackend : public Backend {
 public:
  static absl::StatusOr<std::shared_ptr<TableBackend>> Create(const tg_backend& table);

  // Takes ownership of the table's context, which the destructor will then close.
  virtual void Adopt() = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_TABLE_BACKEND_H_
