// What a MappedHome stands for: a slot of addresses, and the extent or checkpoint that it shows.
//
// A tracked home is mapped privately. Writes collect in anonymous pages, where the page map finds
// them, until Commit() puts them in the extent. An untracked home is mapped shared, so its writes
// go straight there; a fork makes it private until it is next trimmed.
//
// Pages that a checkpoint owns or a forked child can see are never written. The home moves to a new
// extent instead: copy-on-write, a home at a time. Thread-safe, but the user must not write to the
// home during a call that commits or moves it.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_PAGES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_PAGES_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/io/mapping.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/internal/host/backing_file.h"
#include "tidegate/offload/internal/host/chunk.h"
#include "tidegate/offload/internal/host/forks.h"
#include "tidegate/offload/internal/host/home_mapper.h"

namespace tidegate::internal {

class HomePages {
  struct Private {};

 public:
  // Zeros, with `contents` at the start.
  static absl::StatusOr<std::shared_ptr<HomePages>> New(std::shared_ptr<HomeMapper> mapper,
                                                        Bytes size,
                                                        std::span<const std::byte> contents,
                                                        bool in_memory, bool tracked);
  static absl::StatusOr<std::shared_ptr<HomePages>> Of(std::shared_ptr<HomeMapper> mapper,
                                                       const FileRange& source);

  HomePages(Private, std::shared_ptr<HomeMapper> mapper, std::shared_ptr<Chunk::Slot> slot,
            FileRange source, TierChoice tiers, bool tracked);
  HomePages(const HomePages&) = delete;
  HomePages& operator=(const HomePages&) = delete;
  ~HomePages();

  // Fails in a forked child, which can read and write the pages but cannot change the store.
  absl::Status CheckProcess() const { return mapper_->store()->CheckProcess(); }

  bool tracked() const { return tracked_; }
  // The file that the home started from. It has no `file` if there was none.
  const FileRange& source() const { return source_; }
  // Where the contents start in the first page.
  uint64_t head() const { return source_.offset % Mapping::kPage.count(); }
  std::byte* data() const { return slot_->pages().data() + head(); }
  // Null while the contents are in the source.
  std::shared_ptr<Extent> extent() const;

  // As in MappedHome.
  static absl::Status CheckAt(const void* address);
  absl::Status Trim();
  absl::Status ExpectWrites();

  // As in HomeAccess.
  absl::StatusOr<TouchedPages> Touched();
  absl::Status Commit(const TouchedPages& touched);
  bool NeedsPreparing() const;
  absl::Status PrepareForWrite();

  // Set while the home is a storage's.
  std::atomic<bool>& claimed() { return claimed_; }

 private:
  // Fails if the home shows a file that has been changed in place.
  absl::Status CheckSource() const;
  bool SeenByChild() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

  // The pages that differ from the extent or the source.
  absl::StatusOr<TouchedPages> FindPrivateWrites() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // A second mapping of the extent or the source, without the private writes.
  absl::StatusOr<std::unique_ptr<Mapping>> MapOriginal() const;

  // Saves the private writes, takes the pages out of the process's memory, and leaves the home in
  // `mode`. It stays private if a child can see its extent.
  absl::Status Save(const TouchedPages& writes, Mapping::Mode mode)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Moves to a new extent that holds `contents`. The pages of `kept` stay as private writes.
  absl::Status Move(std::span<const std::byte> contents, Mapping::Mode mode,
                    const TouchedPages& kept = {}) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<HomeMapper> mapper_;
  const std::shared_ptr<Chunk::Slot> slot_;
  const FileRange source_;
  // Where the home may go when it moves.
  const TierChoice tiers_;
  const bool tracked_;

  // Makes the calls that read or write the contents take turns. Taken before fork_mutex.
  Mutex mu_;
  std::shared_ptr<Extent> extent_ ABSL_GUARDED_BY(fork_mutex);
  // The first fork whose child can see extent_.
  uint64_t first_fork_ ABSL_GUARDED_BY(fork_mutex) = 0;
  std::atomic<bool> claimed_ = false;
  // Set from ExpectWrites() to the next Commit(). All pages then count as written.
  bool expects_writes_ ABSL_GUARDED_BY(fork_mutex) = false;
  // ExpectWrites() may have moved the contents, and the scheduler has not looked them up since.
  bool moved_unnoticed_ ABSL_GUARDED_BY(fork_mutex) = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_PAGES_H_
