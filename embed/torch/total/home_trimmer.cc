#include "tidegate/torch/total/home_trimmer.h"

#include <pthread.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdint>
#include <fstream>
#include <new>
#include <thread>

namespace tidegate::pytorch::total {
namespace {

constexpr size_t kBytesOfAPage = 4096;
// Linux 5.4 has it, and older C libraries lack the name.
constexpr int kAdvicePageOut = 21;

size_t MappedFileBytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages >> pages;
  return pages * kBytesOfAPage;
}

}  // namespace

void PageOut(std::span<const std::byte> bytes) {
  const size_t head = reinterpret_cast<uintptr_t>(bytes.data()) % kBytesOfAPage;
  madvise(const_cast<std::byte*>(bytes.data()) - head, bytes.size() + head, kAdvicePageOut);
}

HomeTrimmer& HomeTrimmer::Get() {
  // Never destroyed, since its thread may outlive main().
  static HomeTrimmer& trimmer = *[] {
    pthread_atfork(nullptr, nullptr, [] { new (&Get()) HomeTrimmer; });
    return new HomeTrimmer;
  }();
  return trimmer;
}

void HomeTrimmer::Watch(std::span<std::byte> home) {
  const std::scoped_lock lock(mutex_);
  homes_.emplace(home.data(), home.size());
  if (!std::exchange(running_, true)) std::thread([this] { Run(); }).detach();
}

void HomeTrimmer::Clear() {
  const std::scoped_lock lock(mutex_);
  homes_.clear();
}

void HomeTrimmer::Run() {
  constexpr size_t kAllowedGrowth = size_t{4} << 20;
  constexpr std::chrono::milliseconds kPeriod(2);
  constexpr std::chrono::minutes kLongestLull(1);
  size_t least = MappedFileBytes();
  auto last_growth = std::chrono::steady_clock::now();
  while (true) {
    std::this_thread::sleep_for(kPeriod);
    const size_t mapped = MappedFileBytes();
    const std::scoped_lock lock(mutex_);
    if (std::chrono::steady_clock::now() > last_growth + kLongestLull) homes_.clear();
    if (homes_.empty()) {
      running_ = false;
      return;
    }
    least = std::min(least, mapped);
    if (mapped < least + kAllowedGrowth) continue;
    // If a home is gone and its addresses are another's, this advice is harmless to that.
    for (const auto& [start, size] : homes_) PageOut({start, size});
    least = MappedFileBytes();
    last_growth = std::chrono::steady_clock::now();
  }
}

}  // namespace tidegate::pytorch::total
