// The C interface's private pools.

#include <memory>
#include <string_view>

#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/memory/private_pool.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct PrivatePoolHandle {
  static constexpr const char* kKind = "private pool";

  Dependents::Token token;
  // The pool that it is part of, and the label of its allocations.
  RawPool* parent = nullptr;
  std::string_view label;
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

absl::StatusOr<tg_private_pool*> Open(const RuntimeHandle& owner, RawPool& parent,
                                      std::string_view label, tg_stream stream) {
  const Pool& pool = parent.pool();
  return private_pools.Add(std::make_unique<PrivatePoolHandle>(
      PrivatePoolHandle{owner.dependents.Add(), &parent, label,
                        std::make_shared<PrivatePool>(pool, StreamHandle{stream, pool.device()})}));
}

}  // namespace

tg_status tg_private_pool_open(tg_runtime* runtime, tg_stream stream, tg_private_pool** pool) {
  return Guard(pool, [=]() -> absl::StatusOr<tg_private_pool*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    return Open(*owner, owner->embedded->raw_pool(), {}, stream);
  });
}

tg_status tg_tag_private_pool_open(tg_runtime* runtime, const char* tag, tg_stream stream,
                                   tg_private_pool** pool) {
  return Guard(pool, [=]() -> absl::StatusOr<tg_private_pool*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    TG_ASSIGN_OR_RETURN(Tag* const found, owner->embedded->FindTag(-1, tag));
    return Open(*owner, found->raw, found->name, stream);
  });
}

tg_status tg_private_pool_allocate(tg_private_pool* pool, uint64_t size, double timeout,
                                   void** address) {
  return Guard(address, OnPrivatePool(pool, [=](PrivatePoolHandle& p) -> absl::StatusOr<void*> {
                 TG_ASSIGN_OR_RETURN(const absl::Duration duration, TimeoutOf(timeout));
                 return p.parent->KeepPrivate(
                     p.pool->Allocate(Bytes(size), {.label = p.label, .timeout = duration}),
                     p.pool);
               }));
}

tg_status tg_private_pool_allocate_at(tg_private_pool* pool, void* address, uint64_t size) {
  return Guard(OnPrivatePool(pool, [=](PrivatePoolHandle& p) {
    auto* const bytes = static_cast<std::byte*>(address);
    return p.parent->KeepPrivate(p.pool->AllocateAt(bytes, Bytes(size), {.label = p.label}), p.pool)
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
