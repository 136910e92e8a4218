#include "tidegate/torch/total/lending.h"

#include <c10/util/ScopeExit.h>

#include <memory>
#include <mutex>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/total/deferred_work.h"
#include "tidegate/torch/total/home_trimmer.h"

namespace tidegate::pytorch::total {
namespace {

// Null if it cannot be sent there.
void* LendHome(Total& total, c10::StorageImpl& storage) {
  const std::shared_ptr<Buffer> buffer = total.Find(storage);
  total.room().List(*buffer);
  if (buffer->state == Buffer::State::kLoading) total.room().Evict(*buffer);
  if (!buffer->is_away()) {
    // Whoever has tripped the wire may have written, but no longer holds the address.
    if (Swapper::Wake(*buffer, storage)) {
      total.swapper().Await(*buffer, nullptr);
      buffer->state = Buffer::State::kDirty;
    }
    total.room().Evict(*buffer);
    // Without room on the disk it stays.
    if (!buffer->is_away()) total.swapper().Rest(*buffer);
  }
  if (buffer->block) return nullptr;
  std::byte* const home = Swapper::HomeOf(*buffer);
  Check(tg_home_check(home));
  total.holds().LendHome(*buffer);
  HomeTrimmer::Get().Watch({home, buffer->size});
  return home;
}

}  // namespace

void* Lend(Total& total, c10::StorageImpl& storage, LoanTerm term) {
  const bool outside = term == LoanTerm::kStep || term == LoanTerm::kAtHome;
  // Running one of them later could need the room of what has been lent by then.
  if (outside) DeferredWork::RunAll(total);
  const std::scoped_lock lock(total.lock());
  const std::shared_ptr<Buffer> buffer = total.Find(storage);
  if (buffer == nullptr) return nullptr;
  DeferredWork::RunFor(*buffer, total);
  // A program that saves takes every address first. Homes can be lent without a limit.
  const bool prefers_home = term == LoanTerm::kAtHome || (outside && buffer->is_away()) ||
                            total.holds().lent_bytes() + buffer->size > total.room().limit() / 4;
  if ((prefers_home && total.swapper().device().is_cpu() && total.room().planning() &&
       buffer->pins == 0) ||
      (!buffer->block && total.holds().IsLentAtHome(*buffer))) {
    if (void* const home = LendHome(total, storage)) return home;
  }
  PinnedBuffers pinned;
  const auto unpin = c10::make_scope_exit([&] { total.Unpin(pinned, {}, {}, /*succeeded=*/true); });
  const Operand operand = {&storage, Access::kWrite};
  total.Pin({&operand, 1}, {}, pinned);
  total.holds().Lend(*buffer, outside ? LoanTerm::kStep : term);
  return buffer->block.data;
}

void PrepareExport(Total& total, c10::StorageImpl& storage) {
  const std::scoped_lock lock(total.lock());
  Room& room = total.room();
  if (storage.device().is_cpu() && room.planning() &&
      room.used() - room.Evictable() + storage.nbytes() > room.limit() / 4)
    Lend(total, storage, LoanTerm::kAtHome);
}

std::array<uint64_t, 2> VersionOf(Total& total, c10::StorageImpl& storage) {
  const std::scoped_lock lock(total.lock());
  const std::shared_ptr<Buffer> buffer = total.swapper().Find(storage, /*attach=*/false);
  if (buffer == nullptr || !buffer->listed || Swapper::IsTripped(*buffer)) return {};
  if (buffer->is_away()) {
    total.room().Unlist(*buffer);
    const auto list = c10::make_scope_exit([&] { total.room().List(*buffer); });
    if (buffer->block) total.swapper().ReloadIfWritten(*buffer);
    if (!buffer->block) Check(Swapper::TakeWrites(*buffer));
  }
  return {buffer->id, buffer->writes};
}

}  // namespace tidegate::pytorch::total
