// What a scheduler needs of a MappedHome, beyond its public interface.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_

#include "tidegate/offload/internal/host/shelves.h"

namespace tidegate::internal {

// What a scheduler does with a home. Only one may have it.
class HomeAccess {
 public:
  static bool Tracked(const MappedHome& home) { return home.tracked_; }
  // Transfers to such a home would not be whole pages.
  static bool FromFile(const MappedHome& home) { return home.from_file_; }
  // Null while the contents are in the source.
  static const Place* PlaceOf(const MappedHome& home) { return home.place_.get(); }
  static const FileRange& SourceOf(const MappedHome& home) { return home.source_; }
  // Of the contents in their first page.
  static uint64_t Head(const MappedHome& home);

  static absl::StatusOr<TouchedPages> Touched(const MappedHome& home);
  // Moves what was written to the shelf, and drops the pages. An error loses nothing.
  // REQUIRES: no transfer uses the home, if anything was written.
  static absl::Status Commit(MappedHome& home, const TouchedPages& touched);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ACCESS_H_
