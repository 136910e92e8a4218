// Homes that ordinary code can read and write, at an address that never changes.
//
// A framework points its tensors at them, so that its optimizers and its saving see true values
// while an Offloader streams the same bytes from the disk. A home takes memory only where it is
// touched. A write is copied into private memory, which is how Offloader::TakeWrites() finds it,
// whoever made it; until then the home takes as much memory as was changed.
//
// A forked child sees each home as it was at the fork, and its writes stay its own. It cannot make
// homes in an inherited set. While the child lives, the parent's first write to a home copies that
// home, and the old copy still counts against the limit. A write-back from the device that is under
// way at the fork may still reach the child, so flush the offloader first.
//
// Homes need no runtime, and may outlive their source and their offloader. Thread-safe, but nothing
// may write to a home during TakeWrites(), Trim() or ExpectWrites().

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
class HomeMapper;
class HomePages;
}  // namespace internal

class MappedHome {
 public:
  MappedHome(const MappedHome&) = delete;
  MappedHome& operator=(const MappedHome&) = delete;

  std::span<std::byte> bytes() const { return bytes_; }

  // Fails if the address lies in a home that still shows its file, and that file has since been
  // written to or truncated. The home then shows foreign bytes, and reading it may raise SIGBUS, so
  // call this before you read or hand out such a home. Any other address passes.
  static absl::Status CheckAt(const void* address);

  // Takes the pages of an untracked home out of the process's memory, and keeps the contents. After
  // a fork that can need room on the disk; without it, the written pages stay in memory.
  void Trim() const;

  // Says that much of a home on the disk is about to be written. Until its writes are next taken,
  // they go straight to the spill file and need no memory, and all of the home counts as written.
  // It does nothing to a home in memory. REQUIRES: the device's changes to it have been flushed.
  absl::Status ExpectWrites() const;

 private:
  friend class MappedHomes;
  friend class internal::HomeAccess;

  MappedHome(std::shared_ptr<internal::HomePages> pages, Bytes size);

  const std::shared_ptr<internal::HomePages> pages_;
  const std::span<std::byte> bytes_;
};

struct MappedHomesOptions {
  // Homes are in memory up to this, and then in a spill file. An offloader pins those in memory. A
  // limit above the machine's or the container's means three quarters of the available memory.
  Bytes memory_limit;
  // As in OffloadOptions.
  std::string spill_dir;
  // Finds writes by reading everything, which is what happens where the kernel cannot tell.
  bool compare = false;
  WarningSink warn = WarnOnStandardError;
};

struct NewHomeOptions {
  // The home's first contents, which must have its size. Empty means zeros.
  std::span<const std::byte> contents;
  // Keeps this home in RAM even if that exceeds memory_limit.
  bool in_memory = false;
  // Writes to an untracked home are cheaper and go unnoticed, so it cannot be a storage's home.
  bool tracked = true;
};

// A set of homes in one host store: RAM up to a limit, and then a spill file. It is a handle, whose
// copies share the store. An offloader can share it too: see OffloadOptions::homes.
class MappedHomes {
 public:
  explicit MappedHomes(MappedHomesOptions options = {});
  // A set with its own limit, figures and spill file, whose memory also counts against the limit of
  // `outer`.
  MappedHomes(MappedHomesOptions options, const MappedHomes& outer);

  // A full disk shows here. Neither takes a size of zero.
  absl::StatusOr<std::shared_ptr<MappedHome>> New(Bytes size, const NewHomeOptions& options = {});
  // The file is never written: the first write that is taken moves the home to the spill file.
  absl::StatusOr<std::shared_ptr<MappedHome>> Of(const FileRange& range);

  // The bytes that this set's homes take in memory, and in the spill file.
  Bytes in_memory() const;
  Bytes spilled() const;

 private:
  friend class internal::HomeAccess;

  std::shared_ptr<internal::HomeMapper> mapper_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_MAPPED_HOME_H_
