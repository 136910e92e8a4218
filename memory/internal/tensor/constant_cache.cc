#include "tidegate/memory/internal/tensor/constant_cache.h"

#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tidegate::internal {

std::string ConstantCache::KeyOf(const HostTensor& value) {
  const std::string_view bits(reinterpret_cast<const char*>(value.bytes().data()),
                              value.bytes().size());
  return absl::StrCat(DtypeName(value.dtype()), "[", absl::StrJoin(value.shape(), ","), "]", bits);
}

std::optional<Tensor> ConstantCache::Find(std::string_view key) {
  const MutexLock lock(mu_);
  const auto found = index_.find(key);
  if (found == index_.end()) return std::nullopt;
  entries_.splice(entries_.begin(), entries_, found->second);
  return found->second->tensor;
}

Tensor ConstantCache::Insert(std::string key, const Tensor& tensor) {
  std::list<Entry> evicted;  // Freed after the lock is let go.
  const MutexLock lock(mu_);
  if (const auto found = index_.find(key); found != index_.end()) return found->second->tensor;
  entries_.push_front({std::move(key), tensor});
  index_.emplace(entries_.front().key, entries_.begin());
  if (entries_.size() > capacity_) {
    index_.erase(entries_.back().key);
    evicted.splice(evicted.end(), entries_, std::prev(entries_.end()));
  }
  return tensor;
}

}  // namespace tidegate::internal
