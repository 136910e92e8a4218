// An LRU cache of one device's small constant tensors, keyed by dtype, shape and bits. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_

#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "tidegate/base/internal/mutex.h"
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
  Mutex mu_;
  // Most recently used first.
  std::list<Entry> entries_ ABSL_GUARDED_BY(mu_);
  // Its keys point into the entries.
  absl::flat_hash_map<std::string_view, std::list<Entry>::iterator> index_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_CONSTANT_CACHE_H_
