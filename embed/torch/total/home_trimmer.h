// Keeps homes out of the process's memory while code that is no operator reads them.
//
// safetensors takes every weight's address and then writes them all in one call, which would leave
// the whole model mapped. So while homes are lent, a thread watches the process's mapped files, and
// pages the homes out whenever those have grown. That loses no write. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_HOME_TRIMMER_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_HOME_TRIMMER_H_

#include <cstddef>
#include <mutex>
#include <set>
#include <span>
#include <utility>

namespace tidegate::pytorch::total {

// Takes the clean pages of a mapped file out of the process's memory. It loses no write.
void PageOut(std::span<const std::byte> bytes);

class HomeTrimmer {
 public:
  static HomeTrimmer& Get();

  void Watch(std::span<std::byte> home);
  void Clear();

 private:
  void Run();

  std::mutex mutex_;
  // The start and the size of each.
  std::set<std::pair<std::byte*, size_t>> homes_;
  bool running_ = false;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_HOME_TRIMMER_H_
