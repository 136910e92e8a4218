// A range of the address space that shows pages of files. Thread-safe.

#ifndef TIDEGATE_IO_MAPPING_H_
#define TIDEGATE_IO_MAPPING_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/io/file.h"

namespace tidegate::internal {

// Every offset and size is a multiple of kPage, and no size is zero.
class Mapping {
 public:
  static constexpr Bytes kPage = 4_KiB;

  enum class Mode : uint8_t {
    // Writes go to the file (MAP_SHARED).
    kShared,
    // A page is copied when it is first written. The others still follow the file (MAP_PRIVATE).
    kPrivate,
  };

  static absl::StatusOr<std::unique_ptr<Mapping>> Of(const File& file, uint64_t offset, Bytes size,
                                                     Mode mode);
  // Addresses with nothing behind them, for Replace() to fill.
  static absl::StatusOr<std::unique_ptr<Mapping>> Reserve(Bytes size);

  explicit Mapping(std::span<std::byte> pages) : pages_(pages) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::span<std::byte> pages() const { return pages_; }

  // Makes the `size` bytes from `start` on show the file from `offset` on. This is one step, so a
  // thread that reads meanwhile finds the old pages or the new. Private writes are lost.
  absl::Status Replace(uint64_t start, Bytes size, const File& file, uint64_t offset,
                       Mode mode) const;
  // Takes these pages out of the process's memory. Private writes are lost.
  void Drop(uint64_t start, Bytes size) const;

 private:
  const std::span<std::byte> pages_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_MAPPING_H_
