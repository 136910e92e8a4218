// The state that the stand-in's files share.
//
// One mutex guards all of it. Entry points run with that mutex held; only the work on a stream runs
// without it. Nothing is destroyed at exit, because streams may still be running.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_DRIVER_H_
#define TIDEGATE_TESTS_FAKE_CUDA_DRIVER_H_

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string_view>

#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/observer.h"

namespace tidegate::fake_cuda {

inline constexpr int kMostDevices = 8;

struct Context {
  int references = 0;
  CUresult failure = CUDA_SUCCESS;
  // The devices whose plain allocations this one's kernels may use.
  std::set<int> peers;
};

// What must hold when a function is called. Each includes those before it.
enum class Needs : uint8_t {
  kNothing,
  kInit,
  // A current context. If that has failed, the call returns its error.
  kContext,
  // No capture under way that the thread's capture mode has to respect.
  kRelaxed,
};

struct Function {
  void* address = nullptr;
  // The function without the lock, the count and the check of its Needs.
  void* body = nullptr;
  int version = 0;
  Needs needs = Needs::kNothing;
  int64_t calls = 0;
  CUresult injected_error = CUDA_SUCCESS;
  int successes_before_error = 0;
};

struct Driver {
  std::mutex mutex;
  Options options;
  bool initialized = false;
  bool forked = false;
  bool exited = false;
  std::array<Context, kMostDevices> contexts;
  std::map<std::string_view, Function> functions;
  std::unique_ptr<Observer> observer = std::make_unique<Observer>();
};

// The one T of the process, which is never destroyed.
template <typename T>
T& Shared() {
  static T* const instance = std::make_unique<T>().release();
  return *instance;
}

inline Observer& observer() { return *Shared<Driver>().observer; }

// Takes the driver's mutex for the named call. The name must outlive the call.
std::unique_lock<std::mutex> Lock(std::string_view call);
std::string_view CurrentCall();

// Aborts, naming the function that is being called, unless `holds`.
void Require(bool holds, std::string_view rule);

// From here on, the calling thread may not call the driver.
void BecomeStreamThread();
bool OnStreamThread();

// Counts the call and checks its Needs. Anything but success is the call's result.
CUresult BeginCall(std::string_view name);

// contexts.cc
// Null if none is current. It needs no lock.
CUcontext CurrentContext();
int CurrentDevice();
int DeviceOf(CUcontext context);
CUcontext ContextOf(int device);
void RequireDevice(int device);
CUstreamCaptureMode ThreadCaptureMode();
bool ThreadIsUntouched();

// Handles are opaque numbers, so that following one faults.
template <typename Handle>
Handle ToHandle(uintptr_t number) {
  return reinterpret_cast<Handle>(number);  // NOLINT(performance-no-int-to-ptr)
}

// Offers kFunction through cuGetProcAddress. `Pointer` is the toolkit's type for that version.
template <typename Pointer, Pointer kFunction>
class Export;

template <typename... Arguments, CUresult (*kFunction)(Arguments...)>
class Export<CUresult (*)(Arguments...), kFunction> {
 public:
  Export(std::string_view name, int version, Needs needs) {
    name_ = name;
    Shared<Driver>().functions[name] = {.address = reinterpret_cast<void*>(&Call),
                                        .body = reinterpret_cast<void*>(kFunction),
                                        .version = version,
                                        .needs = needs};
  }

 private:
  static CUresult Call(Arguments... arguments) {
    const std::scoped_lock lock(Shared<Driver>().mutex);
    const CUresult result = BeginCall(name_);
    return result == CUDA_SUCCESS ? kFunction(arguments...) : result;
  }

  static inline std::string_view name_;
};

#define FAKE_CUDA_EXPORT(name, version, needs) \
  const Export<PFN_cu##name##_v##version, name> kExport##name("cu" #name, version, Needs::needs)

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_DRIVER_H_
