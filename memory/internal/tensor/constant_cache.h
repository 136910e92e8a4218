// The small constants of one device that were used last, by their dtype, shape and bits.
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/tensor.h"

namespace tidegate::internal {

class ConstantCache {
 public:
  explicit ConstantCache(size_t capacity) : capacity_(capacity) {}

  static std::string KeyOf(const HostTensor& value);

  std::optional<Tensor> Find(std::string_view key);
  // Returns `tensor`, or the equal one that another thread put here first.
  Tensor Insert(std::string key, const Tensor& tensor);

 private:
  struct Entry {
    std::string key;
    Tensor tensor;
  };

  const size_t capacity_;
  std::mutex mu_;
  // Most recently used first. Guarded by mu_.
  std::list<Entry> entries_;
  // Its keys point into the entries. Guarded by mu_.
  absl::flat_hash_map<std::string_view, std::list<Entry>::iterator> index_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_
