// A C++ program on the installed library: keeps a vector in the pinned arena, through an adapter.

#include <tidegate/adapters/pmr.h>
#include <tidegate/tidegate.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

void Check(tg_status status) {
  if (status == TG_OK) return;
  std::fprintf(stderr, "%s\n", tg_last_error());
  std::exit(1);
}

}  // namespace

int main() {
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(nullptr, &runtime));
  {
    tidegate::PinnedResource arena(runtime, {});
    const std::pmr::vector<char> values(4096, &arena);
    tg_memory_stats stats{};
    stats.struct_size = sizeof(stats);
    Check(tg_arena_stats(runtime, &stats));
    if (stats.live == values.size()) std::puts("the arena held the vector");
  }
  Check(tg_runtime_close(runtime));
  return 0;
}
