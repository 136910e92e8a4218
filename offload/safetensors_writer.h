// Writes a safetensors file one tensor at a time, so that a model larger than memory can be saved.
//
// The file is written beside its target, synced to the disk and then renamed: whatever fails, and
// whenever, the path holds the whole old file or the whole new one. The call blocks. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_SAFETENSORS_WRITER_H_
#define TIDEGATE_OFFLOAD_SAFETENSORS_WRITER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tidegate/memory/dtype.h"

namespace tidegate::safetensors {

struct Entry {
  std::string name;
  Dtype dtype = Dtype::kU8;
  std::vector<int64_t> shape;
};

using Metadata = std::map<std::string, std::string>;

// Takes the next piece of a tensor's bytes, of any size.
using Append = absl::FunctionRef<absl::Status(std::span<const std::byte>)>;

// Calls `produce` once for each entry, with its index in `entries`. That call must append exactly
// the tensor's bytes. Wider dtypes come first, so that every tensor is aligned; otherwise the order
// is kept. A symbolic link at `path` is replaced, not followed. Every error begins with the path;
// kUnavailable means that the system refused, as it does when the disk is full.
absl::Status Write(const std::string& path, std::span<const Entry> entries,
                   absl::FunctionRef<absl::Status(size_t entry, Append append)> produce,
                   const Metadata& metadata = {});

}  // namespace tidegate::safetensors

#endif  // TIDEGATE_OFFLOAD_SAFETENSORS_WRITER_H_
