// What stands behind a PyTorch storage that is paged, and keeps its home and its device copy equal.
//
// On the CPU the home is always current: operators that write compute on it, and a device copy is
// only ever read. On a GPU it is the other way round, and the home is brought up to date only when
// someone asks for its address. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_PAGED_STORAGE_H_
#define TIDEGATE_EMBED_TORCH_PAGER_PAGED_STORAGE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pager/contents.h"
#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

class PagedStorage {
 public:
  enum class Kind : uint8_t {
    kWeight,
    // A gradient, an optimizer's state, or a copy of a weight that autograd has saved.
    kScratch,
  };

  // `pager` is the model's. On a GPU a scratch storage's contents are in its scratch pager.
  PagedStorage(std::shared_ptr<Pager> pager, Kind kind, std::shared_ptr<const Contents> contents);
  PagedStorage(const PagedStorage&) = delete;
  PagedStorage& operator=(const PagedStorage&) = delete;
  ~PagedStorage();

  const std::shared_ptr<Pager>& pager() const { return pager_; }
  Kind kind() const { return kind_; }
  size_t size() const { return size_; }
  // Null on a GPU.
  std::byte* host_address() const { return host_address_; }

  // For a lease. It first takes what has been written at home, by whatever route. Null if work at
  // home is under way, or the offloader does not know them. With `slice`, only that part of them.
  std::shared_ptr<const Contents> ContentsToLease(bool writes,
                                                  std::optional<size_t> slice = std::nullopt);
  std::shared_ptr<const Contents> contents() const;

  // Lets operators take a weight in pieces, as partial.h describes. The plan leaves room for
  // `routed` slices from the start, and for others once they are used.
  void Divide(size_t slice_size, bool routed, bool is_table);
  // Zero unless it is a stack.
  size_t slice_size() const { return slice_size_; }
  bool is_table() const { return is_table_; }
  void PrefetchSlice(size_t slice);
  // Copies rows to host memory without loading the rest. Returns false, having done nothing, while
  // the storage is being written.
  bool ReadRows(size_t row_size, std::span<const uint64_t> rows, void* to);

  // These two enclose work on the home, during which it is not put away.
  void BeginWorkAtHome();
  void EndWorkAtHome();
  // Saves what was written at home, and takes the home's pages out of the process's memory. Work
  // at home puts that off until it ends.
  void PutAway();

  // The address of a home with the current contents. What is written there is taken at the next
  // lease. On a GPU it may wait for a copy.
  std::byte* ExportHome();

 private:
  // Takes the writes to the home, and drops its pages.
  tg_status Save() TG_LOCKS_REQUIRED(mu_);
  const std::shared_ptr<const Contents>& Slice(size_t number) TG_LOCKS_REQUIRED(mu_);
  // Drops the units of the contents and of their slices.
  void ForgetUnits() TG_LOCKS_REQUIRED(mu_);
  // A forked child has no offloader, and a retired pager on the CPU loads nothing more.
  bool CanLoad() const { return !pager_->inherited() && !(pager_->on_host() && pager_->retired()); }

  const std::shared_ptr<Pager> pager_;
  const Kind kind_;
  const size_t size_;
  std::byte* const host_address_;
  std::atomic<size_t> slice_size_ = 0;
  std::atomic<bool> is_table_ = false;

  mutable Mutex mu_;
  std::shared_ptr<const Contents> contents_ TG_GUARDED_BY(mu_);
  // By number, the slices that are parts of those contents so far.
  std::map<size_t, std::shared_ptr<const Contents>> slices_ TG_GUARDED_BY(mu_);
  // Whether anyone may have the home's address.
  bool exported_ TG_GUARDED_BY(mu_);
  bool written_on_device_ TG_GUARDED_BY(mu_) = false;
  int workers_at_home_ TG_GUARDED_BY(mu_) = 0;
  bool put_away_when_done_ TG_GUARDED_BY(mu_) = false;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_PAGED_STORAGE_H_
