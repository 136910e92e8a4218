// The stand-in's two exports, and what happens at the start of every call.

#include "tidegate/tests/fake_cuda/driver.h"

#include <pthread.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/kernels.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

thread_local std::string_view current_call = "a stream";
thread_local bool on_stream_thread = false;

Function& Named(std::string_view name) {
  auto& functions = Shared<Driver>().functions;
  const auto found = functions.find(name);
  if (found == functions.end()) Require(false, std::string(name) + " is not in the stand-in");
  return found->second;
}

class DriverControl final : public Control {
 public:
  void Configure(const Options& options) override {
    const auto lock = Lock("Configure");
    Require(options.devices <= kMostDevices, "too many devices");
    driver_.options = options;
    for (auto& [name, function] : driver_.functions) {
      function.calls = 0;
      function.injected_error = CUDA_SUCCESS;
    }
  }

  int64_t Calls(std::string_view function) override {
    const auto lock = Lock("Calls");
    return Named(function).calls;
  }

  int64_t TotalCalls() override {
    const auto lock = Lock("TotalCalls");
    int64_t total = 0;
    for (const auto& [name, function] : driver_.functions) total += function.calls;
    return total;
  }

  Usage CurrentUsage() override {
    const auto lock = Lock("CurrentUsage");
    Usage usage;
    for (const Context& context : driver_.contexts)
      usage.contexts += context.references > 0 ? 1 : 0;
    CountStreams(usage);
    CountEvents(usage);
    CountGraphs(usage);
    CountMemory(usage);
    CountModules(usage);
    return usage;
  }

  bool ThreadIsUntouched() override { return fake_cuda::ThreadIsUntouched(); }

  void FailCall(std::string_view function, int error, int successes) override {
    const auto lock = Lock("FailCall");
    Named(function).injected_error = static_cast<CUresult>(error);
    Named(function).successes_before_error = successes;
  }

  void FailDevice(int device, int error) override {
    const auto lock = Lock("FailDevice");
    RequireDevice(device);
    driver_.contexts[device].failure = static_cast<CUresult>(error);
  }

 private:
  Driver& driver_ = Shared<Driver>();
};

CUresult Init(unsigned int flags) {
  Require(flags == 0, "the flags must be 0");
  if (!std::exchange(Shared<Driver>().initialized, true)) {
    // The mutex is held across a fork, so that the child can still use Control.
    pthread_atfork([] { Shared<Driver>().mutex.lock(); }, [] { Shared<Driver>().mutex.unlock(); },
                   [] {
                     Shared<Driver>().forked = true;
                     Shared<Driver>().mutex.unlock();
                   });
    // As the real driver's teardown does, this comes before the destructors of older statics.
    std::atexit([] {
      const std::scoped_lock lock(Shared<Driver>().mutex);
      Shared<Driver>().exited = true;
    });
  }
  return Shared<Driver>().options.devices == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(Init, 2000, kNothing);

CUresult DriverGetVersion(int* version) {
  *version = Shared<Driver>().options.driver_version;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DriverGetVersion, 2020, kNothing);

CUresult GetErrorName(CUresult error, const char** name) {
  switch (error) {
#define FAKE_CUDA_NAME(code) \
  case code:                 \
    *name = #code;           \
    return CUDA_SUCCESS
    FAKE_CUDA_NAME(CUDA_ERROR_ASSERT);
    FAKE_CUDA_NAME(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    FAKE_CUDA_NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    FAKE_CUDA_NAME(CUDA_ERROR_INVALID_HANDLE);
    FAKE_CUDA_NAME(CUDA_ERROR_INVALID_VALUE);
    FAKE_CUDA_NAME(CUDA_ERROR_NO_DEVICE);
    FAKE_CUDA_NAME(CUDA_ERROR_NOT_FOUND);
    FAKE_CUDA_NAME(CUDA_ERROR_NOT_READY);
    FAKE_CUDA_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    FAKE_CUDA_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    FAKE_CUDA_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    FAKE_CUDA_NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
#undef FAKE_CUDA_NAME
    default:
      *name = nullptr;
      return CUDA_ERROR_INVALID_VALUE;
  }
}
FAKE_CUDA_EXPORT(GetErrorName, 6000, kNothing);

CUresult GetErrorString(CUresult /*error*/, const char** text) {
  *text = "an error from the stand-in driver";
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GetErrorString, 6000, kNothing);

CUresult GetProcAddress(std::string_view name, void** address, int version, cuuint64_t flags) {
  const auto lock = Lock("cuGetProcAddress");
  const Options& options = Shared<Driver>().options;
  if (options.stub) return CUDA_ERROR_STUB_LIBRARY;
  if (version > options.driver_version) return CUDA_ERROR_INVALID_VALUE;
  Require(flags == CU_GET_PROC_ADDRESS_LEGACY_STREAM,
          "ask for the legacy-stream form. NVIDIA's own libraries, such as cuBLAS and NCCL, do "
          "not, and cannot run on the stand-in");
  const Function& function = Named(name);
  Require(version == function.version, "ask for the exact version of " + std::string(name));
  *address = name == options.missing_function ? nullptr : function.address;
  return CUDA_SUCCESS;
}

}  // namespace

std::unique_lock<std::mutex> Lock(std::string_view call) {
  current_call = call;
  return std::unique_lock(Shared<Driver>().mutex);
}

std::string_view CurrentCall() { return current_call; }

void Require(bool holds, std::string_view rule) {
  if (holds) return;
  const std::string message =
      "stand-in CUDA driver: misuse in " + std::string(current_call) + ": " + std::string(rule);
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
}

void BecomeStreamThread() { on_stream_thread = true; }
bool OnStreamThread() { return on_stream_thread; }

CUresult BeginCall(std::string_view name) {
  current_call = name;
  const Driver& driver = Shared<Driver>();
  Function& function = Named(name);
  ++function.calls;
  Require(!driver.forked, "CUDA does not survive fork");
  Require(!driver.exited, "the driver is gone once the process exits");
  Require(!on_stream_thread, "a host function may not call CUDA");
  Require(function.needs < Needs::kInit || driver.initialized, "cuInit must come first");
  Require(function.needs < Needs::kRelaxed || !CaptureForbidsUnsafeCalls(),
          "this breaks a graph capture unless the thread is in relaxed mode");
  if (function.needs >= Needs::kContext) {
    const CUresult failure = driver.contexts[CurrentDevice()].failure;
    if (failure != CUDA_SUCCESS) return failure;
  }
  if (function.injected_error == CUDA_SUCCESS || function.successes_before_error-- > 0) {
    return CUDA_SUCCESS;
  }
  return std::exchange(function.injected_error, CUDA_SUCCESS);
}

}  // namespace tidegate::fake_cuda

tidegate::fake_cuda::Control* TidegateFakeCudaControl() {
  return &tidegate::fake_cuda::Shared<tidegate::fake_cuda::DriverControl>();
}

// NOLINTBEGIN(readability-identifier-naming): cuda.h declares it.
extern "C" [[gnu::visibility("default")]] CUresult cuGetProcAddress_v2(
    const char* symbol, void** pfn, int cudaVersion, cuuint64_t flags,
    CUdriverProcAddressQueryResult* symbolStatus) {
  const CUresult result = tidegate::fake_cuda::GetProcAddress(symbol, pfn, cudaVersion, flags);
  if (result == CUDA_SUCCESS && symbolStatus != nullptr) {
    *symbolStatus =
        *pfn == nullptr ? CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND : CU_GET_PROC_ADDRESS_SUCCESS;
  }
  return result;
}
// NOLINTEND(readability-identifier-naming)
