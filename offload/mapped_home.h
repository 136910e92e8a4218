// Homes that ordinary code can read and write, at an address that never changes.
//
// A framework points its tensors at them, so that its optimizers and its saving see true values
// while an Offloader streams the same bytes from the disk. A home takes memory only where it is
// touched. A write lands in pages of the process's own, which is how Offloader::TakeWrites() finds
// it, whoever made it; until then it takes as much memory as it has changed.
//
// Homes need no runtime, and may outlive their source and their offloader. Thread-safe, but nothing
// may write to a home while its writes are being taken.

#ifndef TIDEGATE_OFFLOAD_MAPPED_HOME_H_
#define TIDEGATE_OFFLOAD_MAPPED_HOME_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/warning.h"
#include "tidegate/offload/file_range.h"

namespace tidegate {

namespace internal {
class HomeAccess;
class Mapping;
class Shelves;
struct Place;
struct TouchedPages;
}  // namespace internal

class MappedHome {
 public:
  MappedHome(const MappedHome&) = delete;
  MappedHome& operator=(const MappedHome&) = delete;
  ~MappedHome();

  std::span<std::byte> bytes() const { return bytes_; }

  // Takes the pages of an untracked home out of the process's memory, and keeps the contents.
  void Trim() const;

 private:
  friend class MappedHomes;
  friend class internal::HomeAccess;

  MappedHome();

  std::shared_ptr<internal::Shelves> shelves_;
  // One of these holds the contents.
  FileRange source_;
  std::shared_ptr<const internal::Place> place_;
  std::unique_ptr<internal::Mapping> mapping_;
  std::span<std::byte> bytes_;
  bool tracked_ = true;
  bool from_file_ = false;
};

struct MappedHomesOptions {
  // Homes are in memory up to this, and then in a spill file. An offloader pins those in memory.
  Bytes memory_limit;
  // As in OffloadOptions.
  std::string spill_dir;
  // Finds writes by reading everything, which is what happens where the kernel cannot tell.
  bool compare = false;
  WarningSink warn = WarnOnStandardError;
};

struct NewHomeOptions {
  // Zeros if empty. Otherwise it has the home's size.
  std::span<const std::byte> contents;
  // Whatever the limit.
  bool in_memory = false;
  // If not, writes are cheaper and go unnoticed, so it cannot be a storage's home.
  bool tracked = true;
};

// A handle whose copies share the limit and the files.
class MappedHomes {
 public:
  explicit MappedHomes(MappedHomesOptions options = {});

  // A full disk shows here. Neither takes a size of zero.
  absl::StatusOr<std::shared_ptr<MappedHome>> New(Bytes size, const NewHomeOptions& options = {});
  // The file is never written: the first write that is taken moves the home to the spill file.
  absl::StatusOr<std::shared_ptr<MappedHome>> Of(const FileRange& range);

  Bytes in_memory() const;
  Bytes spilled() const;

 private:
  std::shared_ptr<internal::Shelves> shelves_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_MAPPED_HOME_H_
