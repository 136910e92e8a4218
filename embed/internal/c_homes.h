// What a tg_homes and a tg_home stand for.

#ifndef TIDEGATE_EMBED_INTERNAL_C_HOMES_H_
#define TIDEGATE_EMBED_INTERNAL_C_HOMES_H_

#include <memory>

#include "tidegate/embed/internal/boundary.h"
#include "tidegate/embed/internal/handle_table.h"
#include "tidegate/offload/mapped_home.h"

namespace tidegate::internal {

struct HomesHandle {
  static constexpr const char* kKind = "set of homes";

  MappedHomes homes;
};

inline constinit HandleTable<tg_homes, HomesHandle, 'H', 1 << 12> home_sets;

struct HomeHandle {
  static constexpr const char* kKind = "home";

  std::shared_ptr<MappedHome> home;
};

// A trainable tensor has up to five: its weights, its gradient and the optimizer's state.
inline constinit HandleTable<tg_home, HomeHandle, 'h', 1 << 20> mapped_homes;

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_C_HOMES_H_
