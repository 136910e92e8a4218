// Work on some storages that has been put off until one of them is next used.
//
// Meanwhile asking for their mutable addresses throws, so that nothing reads the old values.
// Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_DEFERRED_WORK_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_DEFERRED_WORK_H_

#include <c10/core/Storage.h>

#include <memory>
#include <mutex>
#include <vector>

#include "tidegate/torch/total/buffer.h"
#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

class DeferredWork : public std::enable_shared_from_this<DeferredWork> {
 public:
  DeferredWork(const DeferredWork&) = delete;
  DeferredWork& operator=(const DeferredWork&) = delete;
  virtual ~DeferredWork() = default;

  // Work that throws stays deferred. These two may be called with the total's lock held.
  static void RunAll(Total& total);
  static void RunFor(Buffer& buffer, Total& total);

  // REQUIRES: the lock is held, and nothing pins the buffers or has been deferred on them.
  void Defer(std::vector<std::shared_ptr<Buffer>> buffers);
  // Does nothing if it has run. REQUIRES: the lock is not held.
  void Run();

 protected:
  explicit DeferredWork(Total& total) : total_(total) {}

  Total& total() const { return total_; }

 private:
  // If it throws it must have changed nothing, or be able to go on from where it was.
  virtual void Perform() = 0;

  Total& total_;
  std::mutex running_;
  bool done_ = false;
  std::vector<std::shared_ptr<Buffer>> buffers_;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_DEFERRED_WORK_H_
