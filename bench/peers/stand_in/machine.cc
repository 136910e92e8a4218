#include "tidegate/bench/peers/stand_in/machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace tidegate::peers {
namespace machine {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;

// Each has a cache line of its own, so that threads do not slow each other here.
struct alignas(64) Stream {
  std::atomic<uint64_t> lag = 0;
  // What it has been made to wait for ends then.
  std::atomic<uint64_t> held_until = 0;
};
struct alignas(64) Event {
  std::atomic<uint64_t> completes_at = 0;
};
struct alignas(64) Tally {
  std::array<std::atomic<uint64_t>, CallCounts().size()> calls{};
};

struct Thread {
  Tally* tally = nullptr;
  // The stack of contexts, of which the one at `top` is current.
  std::array<void*, 8> contexts{};
  size_t top = 0;
  int capture_mode = 0;
};

[[gnu::tls_model("initial-exec")]] thread_local Thread this_thread;
int primary_context;
alignas(64) std::atomic<uint64_t> now = 0;
std::array<Tally, 1024> tallies;
std::atomic<size_t> threads = 0;
std::atomic<int> lagging_streams = 0;
Stream default_stream;

Tally& OwnTally() {
  if (this_thread.tally == nullptr) [[unlikely]]
    this_thread.tally = &tallies.at(threads++);
  return *this_thread.tally;
}

void Add(const Tally& tally, CallCounts& sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += tally.calls[i].load(kRelaxed);
}

Stream& StreamOf(void* handle) {
  // The null, legacy and per-thread streams are 0, 1 and 2.
  return reinterpret_cast<uintptr_t>(handle) <= 2 ? default_stream : *static_cast<Stream*>(handle);
}

std::atomic<uint64_t>& CompletionOf(void* event) {
  return static_cast<Event*>(event)->completes_at;
}

constexpr StandInControl kControl = {
    .now = &now,
    .set_lag =
        [](void* stream, uint64_t operations) {
          if (StreamOf(stream).lag.exchange(operations) > 0) --lagging_streams;
          if (operations > 0) ++lagging_streams;
        },
    .calls_of_this_thread =
        [] {
          CallCounts sum{};
          Add(OwnTally(), sum);
          return sum;
        },
    .calls_of_all_threads =
        [] {
          CallCounts sum{};
          for (const Tally& tally : tallies) Add(tally, sum);
          return sum;
        },
};

}  // namespace

void Count(Call call) {
  std::atomic<uint64_t>& count = OwnTally().calls[static_cast<size_t>(call)];
  count.store(count.load(kRelaxed) + 1, kRelaxed);
}

void* PrimaryContext() { return &primary_context; }
void* CurrentContext() { return this_thread.contexts[this_thread.top]; }
void SetCurrentContext(void* context) { this_thread.contexts[this_thread.top] = context; }
void PushContext(void* context) { this_thread.contexts.at(++this_thread.top) = context; }

void* PopContext() {
  void* const context = std::exchange(this_thread.contexts[this_thread.top], nullptr);
  if (this_thread.top > 0) --this_thread.top;
  return context;
}

int ExchangeCaptureMode(int mode) { return std::exchange(this_thread.capture_mode, mode); }

uintptr_t NewAddresses(size_t size) {
  static std::atomic<uintptr_t> next = uintptr_t{1} << 44;
  Count(Call::kOther);
  return next.fetch_add((size + kGranule - 1) / kGranule * kGranule);
}

void* NewStream() {
  Count(Call::kOther);
  return new Stream;
}

void* NewEvent() {
  Count(Call::kEvent);
  return new Event;
}

void DeleteEvent(void* event) {
  Count(Call::kEvent);
  delete static_cast<Event*>(event);
}

void Record(void* event, void* stream) {
  Count(Call::kEvent);
  const Stream& on = StreamOf(stream);
  CompletionOf(event).store(
      std::max(now.load(kRelaxed) + on.lag.load(kRelaxed), on.held_until.load(kRelaxed)), kRelaxed);
}

void Wait(void* stream, void* event) {
  Count(Call::kWait);
  std::atomic<uint64_t>& until = StreamOf(stream).held_until;
  until.store(std::max(until.load(kRelaxed), CompletionOf(event).load(kRelaxed)), kRelaxed);
}

bool IsComplete(void* event) {
  Count(Call::kEvent);
  return CompletionOf(event).load(kRelaxed) <= now.load(kRelaxed);
}

void Synchronize(void* stream) {
  Count(Call::kWait);
  const Stream& on = StreamOf(stream);
  if (on.lag > 0 || on.held_until > now) Unsupported("way to wait for a stream that lags");
}

void SynchronizeDevice() {
  Count(Call::kWait);
  if (lagging_streams > 0) Unsupported("way to wait for a stream that lags");
}

void Unsupported(const char* name) {
  std::fprintf(stderr, "peers: the stand-in has no %s. Add it in bench/peers/stand_in.\n", name);
  std::_Exit(1);
}

}  // namespace machine

const StandInControl* GetStandInControl() { return &machine::kControl; }

}  // namespace tidegate::peers
