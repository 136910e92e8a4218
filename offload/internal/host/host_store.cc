#include "tidegate/offload/internal/host/host_store.h"

#include <string_view>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/host_memory.h"

namespace tidegate::internal {

std::shared_ptr<HostStore> HostStore::Create(Options options) {
  return ShareInThisProcess(std::make_unique<HostStore>(Private{}, std::move(options)));
}

HostStore::HostStore(Private, Options options)
    : options_(std::move(options)),
      memory_(std::make_shared<Quota>(WithinHostMemory(options_.memory_limit),
                                      options_.within ? options_.within->memory() : nullptr)) {}

HostStore::~HostStore() {
  for (const auto& [forks, extents] : retired_) {
    for (const std::shared_ptr<Extent>& extent : extents) extent->KeepContents();
  }
}

absl::StatusOr<std::shared_ptr<Region>> HostStore::NewRegion(Tier tier, Bytes size) {
  TG_ASSIGN_OR_RETURN(std::shared_ptr<BackingFile> backing, FileOf(tier));
  return Region::Create(std::move(backing), size);
}

absl::StatusOr<std::shared_ptr<BackingFile>> HostStore::FileOf(Tier tier) {
  MutexLock lock(mu_);
  std::weak_ptr<BackingFile>& open = files_[static_cast<size_t>(tier)];
  if (std::shared_ptr<BackingFile> backing = open.lock()) return backing;
  std::string warning;
  const auto note = [&warning](std::string_view message) { warning = message; };
  TG_ASSIGN_OR_RETURN(std::shared_ptr<SpillFile> file,
                      tier == Tier::kMemory ? SpillFile::CreateInMemory()
                                            : SpillFile::Create(options_.spill_dir, note));
  auto backing = std::make_shared<BackingFile>(std::move(file), tier);
  open = backing;
  const bool warns = !warning.empty() && !std::exchange(warned_, true);
  lock.Unlock();
  if (warns && options_.warn) options_.warn(warning);
  return backing;
}

void HostStore::Retire(std::shared_ptr<Extent> extent, uint64_t first_fork) {
  {
    const MutexLock lock(fork_mutex);
    retired_[{first_fork, NextFork()}].push_back(std::move(extent));
  }
  Reclaim();
}

void HostStore::Reclaim() {
  // The extents are destroyed after the mutex is released.
  std::vector<std::vector<std::shared_ptr<Extent>>> unseen;
  const MutexLock lock(fork_mutex);
  for (auto group = retired_.begin(); group != retired_.end();) {
    if (AnyChildAlive(group->first.first, group->first.second)) {
      ++group;
    } else {
      unseen.push_back(std::move(group->second));
      group = retired_.erase(group);
    }
  }
}

}  // namespace tidegate::internal
