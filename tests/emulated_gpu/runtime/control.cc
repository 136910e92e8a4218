// What the Python package emulated_gpu calls through ctypes.

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <future>
#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"
#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/emulated_gpu/runtime/race_observer.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

// As for ThreadSanitizer.
constexpr int kRaceExitStatus = 66;

// The races that nobody has taken. Guarded by the driver's mutex.
using Races = std::deque<std::string>;

void FailIfRaced() {
  const auto lock = fake_cuda::Lock("exit");
  if (Shared<Races>().empty() || Shared<fake_cuda::Driver>().forked) return;
  std::fprintf(stderr, "emulated GPU: the run fails, because it had %zu race(s)\n",
               Shared<Races>().size());
  std::fflush(nullptr);
  _exit(kRaceExitStatus);
}

// The text stays valid until the thread's next such call.
const char* Keep(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): only Python calls these.
extern "C" {

// Returns an error, or null. REQUIRES: it is called once, before any CUDA call.
const char* TidegateEmulatedStart(int devices, const char* memory, bool peer_access,
                                  bool late_copies) {
  const absl::StatusOr<Bytes> size = Bytes::Parse(memory);
  if (!size.ok()) return Keep(std::string(size.status().message()));
  TidegateFakeCudaControl()->Configure({.devices = devices,
                                        .device_memory = size->count(),
                                        .can_access_peers = peer_access,
                                        .late_copies = late_copies});
  Shared<fake_cuda::Driver>().observer = std::make_unique<RaceObserver>(Shared<Races>());
  // Registered before any other library's handlers, so that it runs after them.
  std::atexit(FailIfRaced);
  return nullptr;
}

void TidegateEmulatedSetGranularity(uint64_t bytes) {
  const auto lock = fake_cuda::Lock(__func__);
  Shared<fake_cuda::Driver>().options.granularity = bytes;
}

// Removes the oldest race and returns its message, or null.
const char* TidegateEmulatedTakeRace() {
  const auto lock = fake_cuda::Lock(__func__);
  if (Shared<Races>().empty()) return nullptr;
  const char* message = Keep(std::move(Shared<Races>().front()));
  Shared<Races>().pop_front();
  return message;
}

// A line for each function: its name, a space and its count.
const char* TidegateEmulatedCalls() {
  std::string lines;
  for (const auto& [name, count] : CallCounts()) absl::StrAppend(&lines, name, " ", count, "\n");
  return Keep(std::move(lines));
}

// Holds the stream until the result goes to TidegateEmulatedOpenGate(). Null on failure.
std::promise<void>* TidegateEmulatedHoldStream(cudaStream_t stream, int device) {
  const auto lock = fake_cuda::Lock(__func__);
  if (Prepare(Needs::kInit) != cudaSuccess || !IsDevice(device)) return nullptr;
  const DeviceScope scope(device);
  auto gate = std::make_unique<std::promise<void>>();
  const CUresult result = fake_cuda::Enqueue(
      stream, {.work = [opened = gate->get_future().share()] { opened.wait(); }});
  return result == CUDA_SUCCESS ? gate.release() : nullptr;
}

void TidegateEmulatedOpenGate(std::promise<void>* gate) {
  std::unique_ptr<std::promise<void>>(gate)->set_value();
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage)

}  // namespace tidegate::emulated_gpu
