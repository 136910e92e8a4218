// Memory with a name, which can be paused apart from the rest: a pool of its own under the device's
// budget. It lives as long as its runtime. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_TAG_H_
#define TIDEGATE_EMBED_INTERNAL_TAG_H_

#include <string>
#include <string_view>
#include <utility>

#include "tidegate/embed/internal/raw_pool.h"

namespace tidegate::internal {

struct Tag {
  Tag(std::string_view name, Pool pool) : name(name), raw(std::move(pool)) {}

  // It is also the label of the tag's allocations.
  const std::string name;
  RawPool raw;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_TAG_H_
