// Keeps files open for as long as anything refers to their bytes.
//
// Most programs save by writing a new file and renaming it over the old one. Whoever holds the old
// file can go on reading it, and its space is freed with the last holder.
//
// Descriptors belong to the process, so this state does too. One version of a file takes one
// descriptor, however often it is held. Held files take at most a quarter of the descriptors that
// the process may open (the soft RLIMIT_NOFILE). Further ones get numbers above that limit, where
// they are in nobody's way, as far as the hard limit allows. Only KeepOpen() takes more.
// Thread-safe.

#ifndef TIDEGATE_IO_HELD_FILES_H_
#define TIDEGATE_IO_HELD_FILES_H_

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "tidegate/io/file.h"
#include "tidegate/io/file_info.h"

namespace tidegate::internal {

// Returns the file's version, which all its holders share. If no descriptor is to spare the result
// has none, and File::Reopen() goes by its path.
std::shared_ptr<const FileInfo> Hold(const File& file);

// Call it before the file at `path` is deleted, renamed or replaced. If that file is held with no
// descriptor, it gets one, up to three quarters of the process's. Beyond that it is
// kResourceExhausted. Any other path passes.
absl::Status KeepOpen(const std::string& path);

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_HELD_FILES_H_
