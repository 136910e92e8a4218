// Where homes live on the host: in RAM up to one limit, and then in one spill file.
//
// A store has two kinds of client, and may have several of each. A HomeMapper makes the homes that
// the user can address, and a HomeAllocator makes an offloader's own. All of them charge their RAM
// to memory(), and take regions of the store's files. A file is open only while a part of it is in
// use. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_STORE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_STORE_H_

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/warning.h"
#include "tidegate/offload/internal/host/backing_file.h"
#include "tidegate/offload/internal/host/forks.h"
#include "tidegate/offload/internal/host/quota.h"

namespace tidegate::internal {

class HostStore {
  struct Private {};

 public:
  struct Options {
    // It is lowered if the machine or the container does not have that much.
    Bytes memory_limit;
    // As in OffloadOptions.
    std::string spill_dir;
    WarningSink warn;
    // If set, this store's memory counts against that store's limit too.
    std::shared_ptr<HostStore> within;
  };

  static std::shared_ptr<HostStore> Create(Options options);

  HostStore(Private, Options options);
  HostStore(const HostStore&) = delete;
  HostStore& operator=(const HostStore&) = delete;
  ~HostStore();

  // Fails in a forked child, which must call nothing else.
  absl::Status CheckProcess() const { return process_.Check(); }

  const std::shared_ptr<Quota>& memory() const { return memory_; }

  // REQUIRES: `size` is whole pages, and not zero.
  absl::StatusOr<std::shared_ptr<Region>> NewRegion(Tier tier, Bytes size);

  // Takes an extent that a mapped home no longer shows, and keeps it for as long as a child of one
  // of the forks since `first_fork` is alive.
  void Retire(std::shared_ptr<Extent> extent, uint64_t first_fork) ABSL_LOCKS_EXCLUDED(fork_mutex);
  // Frees the retired extents whose children have gone.
  void Reclaim() ABSL_LOCKS_EXCLUDED(fork_mutex);

 private:
  // The first fork that could see an extent, and the first that could not.
  using ForkRange = std::pair<uint64_t, uint64_t>;

  absl::StatusOr<std::shared_ptr<BackingFile>> FileOf(Tier tier);

  const ProcessStamp process_;
  const Options options_;
  const std::shared_ptr<Quota> memory_;

  Mutex mu_;
  // By Tier.
  std::array<std::weak_ptr<BackingFile>, 2> files_ ABSL_GUARDED_BY(mu_);
  bool warned_ ABSL_GUARDED_BY(mu_) = false;

  std::map<ForkRange, std::vector<std::shared_ptr<Extent>>> retired_ ABSL_GUARDED_BY(fork_mutex);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_STORE_H_
