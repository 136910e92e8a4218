// The C interface's private pools.

#include <memory>

#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/memory/private_pool.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct PrivatePoolHandle {
  static constexpr const char* kKind = "private pool";

  Dependents::Token token;
  EmbeddedRuntime* runtime = nullptr;
  // Each live allocation has a reference too.
  std::shared_ptr<PrivatePool> pool;
};

constinit HandleTable<tg_private_pool, PrivatePoolHandle, 'P', 1 << 16> private_pools;

template <typename Body>
auto OnPrivatePool(const tg_private_pool* handle, Body body) {
  return [=]() -> std::invoke_result_t<Body, PrivatePoolHandle&> {
    TG_ASSIGN_OR_RETURN(PrivatePoolHandle* const found, private_pools.Find(handle));
    return body(*found);
  };
}

}  // namespace

tg_status tg_private_pool_open(tg_runtime* runtime, tg_stream stream, tg_private_pool** pool) {
  return Guard(pool, [=]() -> absl::StatusOr<tg_private_pool*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    Runtime& parent = owner->embedded->runtime();
    return private_pools.Add(std::make_unique<PrivatePoolHandle>(PrivatePoolHandle{
        owner->dependents.Add(), owner->embedded.get(),
        std::make_shared<PrivatePool>(parent.pool(), StreamHandle{stream, parent.device()})}));
  });
}

tg_status tg_private_pool_allocate(tg_private_pool* pool, uint64_t size, double timeout,
                                   void** address) {
  return Guard(address, OnPrivatePool(pool, [=](PrivatePoolHandle& p) -> absl::StatusOr<void*> {
                 TG_ASSIGN_OR_RETURN(const absl::Duration duration, TimeoutOf(timeout));
                 return p.runtime->raw_pool().KeepPrivate(
                     p.pool->Allocate(Bytes(size), {.timeout = duration}), p.pool);
               }));
}

tg_status tg_private_pool_allocate_at(tg_private_pool* pool, void* address, uint64_t size) {
  return Guard(OnPrivatePool(pool, [=](PrivatePoolHandle& p) {
    auto* const bytes = static_cast<std::byte*>(address);
    return p.runtime->raw_pool()
        .KeepPrivate(p.pool->AllocateAt(bytes, Bytes(size)), p.pool)
        .status();
  }));
}

tg_status tg_private_pool_blocks(tg_private_pool* pool, tg_block_callback visit, void* user) {
  return Guard(OnPrivatePool(
      pool, [=](PrivatePoolHandle& p) { return VisitBlocks(p.pool->Blocks(), visit, user); }));
}

tg_status tg_private_pool_release(tg_private_pool* pool) {
  return Guard(OnPrivatePool(pool, [](PrivatePoolHandle& p) {
    p.pool->Release();
    return absl::OkStatus();
  }));
}

tg_status tg_private_pool_close(tg_private_pool* pool) {
  return Guard(OnPrivatePool(pool, [=](PrivatePoolHandle& p) {
    if (p.pool.use_count() == 1) return private_pools.Close(pool);
    return absl::FailedPreconditionError(
        "the private pool still has live allocations. Free those first.");
  }));
}
