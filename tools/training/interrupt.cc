#include "tidegate/tools/training/interrupt.h"

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>

#include "tidegate/tools/cli/signals.h"

namespace tidegate::tools {
namespace {

// `timeout` signals the process and then its group, which is one request and not two.
constexpr int64_t kEchoMilliseconds = 500;

// The handlers to restore, in the order of kInterrupts.
std::array<void (*)(int), kInterrupts.size()> previous;
// When the first interrupt came, in milliseconds. Zero until then.
std::atomic<int64_t> requested_at = 0;

void OnSignal(int signal) {
  timespec time = {};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000 + 1;
  int64_t first = 0;
  if (requested_at.compare_exchange_strong(first, now)) return;
  if (signal != SIGINT || now - first < kEchoMilliseconds) return;
  std::signal(SIGINT, previous.front());
  std::raise(SIGINT);
}

}  // namespace

DeferInterrupt::DeferInterrupt() {
  requested_at = 0;
  for (size_t i = 0; i < kInterrupts.size(); ++i) {
    previous[i] = std::signal(kInterrupts[i], OnSignal);
    // What the parent ignores, as nohup does, stays ignored.
    if (previous[i] == SIG_IGN) std::signal(kInterrupts[i], SIG_IGN);
  }
}

DeferInterrupt::~DeferInterrupt() {
  for (size_t i = 0; i < kInterrupts.size(); ++i) std::signal(kInterrupts[i], previous[i]);
}

bool DeferInterrupt::requested() { return requested_at != 0; }

}  // namespace tidegate::tools
