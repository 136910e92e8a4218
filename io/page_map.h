// Finds the pages of a private file mapping that have been written.

#ifndef TIDEGATE_IO_PAGE_MAP_H_
#define TIDEGATE_IO_PAGE_MAP_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace tidegate::internal {

struct TouchedPages {
  // Whether any page is resident, written or not.
  bool any = false;
  // Runs of whole pages, in order.
  std::vector<std::span<std::byte>> written;
};

// Reads /proc/self/pagemap, where a page that was copied on write shows as anonymous. Unlike a
// signal handler this sees writes by system calls too, and unlike a dirty bit it survives swapping.
// Thread-safe.
class PageMap {
 public:
  // Null where the kernel has no page map, as in some sandboxes.
  static std::unique_ptr<PageMap> Open();

  explicit PageMap(int descriptor) : descriptor_(descriptor) {}
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap();

  // Reads 8 bytes for each page, and touches none of the pages.
  absl::StatusOr<TouchedPages> Scan(std::span<std::byte> pages) const;

 private:
  const int descriptor_;
};

// The same answer without a page map, by comparing with an unwritten mapping of the same pages.
TouchedPages ComparePages(std::span<std::byte> pages, std::span<const std::byte> original);

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_PAGE_MAP_H_
