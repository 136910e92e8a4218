// What a scheduler needs of a MappedHome, beyond its public interface.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/mapped_home.h"

namespace tidegate::internal {

class HostStore;

// A call that can move the home's contents says so; take the
// home again from HomeAllocator::HomeOf() after it.
class HomeAccess {
 public:
  // Returns a pointer to the same home, whose copies keep it from being claimed again. Null if it
  // is claimed already: a write is found only once, so a second storage would miss it.
  static std::shared_ptr<MappedHome> Claim(const std::shared_ptr<MappedHome>& home);

  static bool Tracked(const MappedHome& home);
  // A home from a file need not start on a page, so transfers cannot write to it.
  static bool FromFile(const MappedHome& home);

  // Finds the pages that the user has written, or only read.
  static absl::StatusOr<TouchedPages> Touched(const MappedHome& home);
  // Saves the written pages, which may move the contents, and takes all pages out of the process's
  // memory. An error loses nothing. REQUIRES: no transfer uses the home, if anything was written.
  static absl::Status Commit(MappedHome& home, const TouchedPages& touched);

  // Whether PrepareForWrite() must come before a transfer to the home. It never waits for a disk.
  static bool NeedsPreparing(const MappedHome& home);
  // Moves the contents if a forked child can see them, and blocks meanwhile. An error loses
  // nothing. REQUIRES: no transfer is writing to the home.
  static absl::Status PrepareForWrite(MappedHome& home);

  // For HomeAllocator.
  static const HomePages& PagesOf(const MappedHome& home) { return *home.pages_; }
  static const std::shared_ptr<HostStore>& StoreOf(const MappedHomes& homes);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_
