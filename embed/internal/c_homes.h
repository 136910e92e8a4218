// What a tg_home stands for.

#ifndef TIDEGATE_EMBED_INTERNAL_C_HOMES_H_
#define TIDEGATE_EMBED_INTERNAL_C_HOMES_H_

#include <memory>

#include "tidegate/embed/internal/boundary.h"
#include "tidegate/embed/internal/handle_table.h"
#include "tidegate/offload/mapped_home.h"

namespace tidegate::internal {

struct HomeHandle {
  static constexpr const char* kKind = "home";

  std::shared_ptr<MappedHome> home;
};

// Each is a mapping, and by default a process may have half as many of those.
inline constinit HandleTable<tg_home, HomeHandle, 'h', 1 << 17> mapped_homes;

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_C_HOMES_H_
