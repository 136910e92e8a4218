// Pages of a file in the address space, and a way to tell which of them have been written.

#ifndef TIDEGATE_IO_MAPPING_H_
#define TIDEGATE_IO_MAPPING_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/io/file.h"

namespace tidegate::internal {

class Mapping {
 public:
  static constexpr Bytes kPage = 4_KiB;

  enum class Writes : uint8_t {
    kReachTheFile,
    // A page that is written becomes the process's own. The others still follow the file.
    kStayPrivate,
  };

  // REQUIRES: `offset` and `size` are whole pages, and `size` is not zero.
  static absl::StatusOr<std::unique_ptr<Mapping>> Of(const File& file, uint64_t offset, Bytes size,
                                                     Writes writes);

  explicit Mapping(std::span<std::byte> pages) : pages_(pages) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> pages() const { return pages_; }

  // Shows the pages of `other`, which has the same size, at this one's address.
  absl::Status Become(std::unique_ptr<Mapping> other);
  // Takes the pages out of the process's memory. Private writes are lost.
  void Drop() const;

 private:
  std::span<std::byte> pages_;
};

struct TouchedPages {
  // Whether any page counts as the process's memory.
  bool any = false;
  // Runs of whole pages, in order.
  std::vector<std::span<std::byte>> written;
};

// The kernel's record of which pages are the process's own. Unlike a signal handler it sees writes
// by system calls too, and unlike a dirty bit it lasts when memory is short. Thread-safe.
class PageMap {
 public:
  // Null where the kernel has none, as in some sandboxes.
  static std::unique_ptr<PageMap> Open();

  explicit PageMap(int descriptor) : descriptor_(descriptor) {}
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap();

  // For a private mapping. It reads 8 bytes a page, and touches none.
  absl::StatusOr<TouchedPages> Scan(std::span<std::byte> pages) const;

 private:
  const int descriptor_;
};

// The same answer with no help, from an unwritten mapping of the same pages. It reads both whole.
TouchedPages ComparePages(std::span<std::byte> pages, std::span<const std::byte> original);

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_MAPPING_H_
