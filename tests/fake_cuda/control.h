// What a test can ask of the stand-in driver, besides CUDA's own functions. Thread-safe.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_CONTROL_H_
#define TIDEGATE_TESTS_FAKE_CUDA_CONTROL_H_

#include <cstdint>
#include <string_view>

namespace tidegate::fake_cuda {

struct Options {
  int devices = 2;
  uint64_t device_memory = uint64_t{16} << 30;
  // At least a page.
  uint64_t granularity = uint64_t{2} << 20;
  // 1000 * major + 10 * minor.
  int driver_version = 13000;
  bool can_map = true;
  bool can_access_peers = true;
  // Registering host memory past this many bytes fails. 0 refuses all of it.
  uint64_t pin_limit = UINT64_MAX;
  // A copy to or from pinned memory waits until the host asks, directly or not, for its completion.
  bool late_copies = false;
  // Acts as the toolkit's stub library.
  bool stub = false;
  // A function that the driver lacks, such as "cuMemMap". It must have static lifetime.
  std::string_view missing_function;
  // The attributes for GPUDirect RDMA, and for export as a POSIX file descriptor.
  bool has_rdma = true;
  bool has_export = true;
  // Whether memory with that flag is refused although the attribute offers it. The first is refused
  // only by cuMemSetAccess, and the second by cuMemCreate.
  bool refuses_rdma = false;
  bool refuses_export = false;
  // The granularity of memory for GPUDirect RDMA, where that is the larger.
  uint64_t rdma_granularity = 0;
};

struct Usage {
  int contexts = 0;
  int streams = 0;
  int events = 0;
  int modules = 0;
  int graphs = 0;
  uint64_t device_bytes = 0;
  uint64_t pinned_bytes = 0;
  // The parts of device_bytes that were created for GPUDirect RDMA, and for export.
  uint64_t rdma_bytes = 0;
  uint64_t exportable_bytes = 0;
  // The threads that are inside cuEventSynchronize, by whether a real driver would sleep or spin.
  int sleeping_threads = 0;
  int spinning_threads = 0;

  friend bool operator==(const Usage&, const Usage&) = default;
};

// Functions are named as in CUDA's documentation: "cuMemAlloc". An unknown name aborts. Errors are
// CUresult values.
class Control {
 public:
  // Also forgets the call counts and the injected errors.
  virtual void Configure(const Options& options) = 0;

  virtual int64_t Calls(std::string_view function) = 0;
  virtual int64_t TotalCalls() = 0;
  // What is held now, over all devices.
  virtual Usage CurrentUsage() = 0;
  // Whether the calling thread has no current context and is in the default capture mode.
  virtual bool ThreadIsUntouched() = 0;

  // After `successes` more calls, one call of `function` returns `error` and has no effect.
  virtual void FailCall(std::string_view function, int error, int successes) = 0;
  // As after a kernel's fault: queued work is dropped, and every call in the device's context
  // returns `error` until the context's last reference is released.
  virtual void FailDevice(int device, int error) = 0;

 protected:
  ~Control() = default;
};

}  // namespace tidegate::fake_cuda

// The stand-in's only export besides cuGetProcAddress_v2.
extern "C" [[gnu::visibility("default")]] tidegate::fake_cuda::Control* TidegateFakeCudaControl();

#endif  // TIDEGATE_TESTS_FAKE_CUDA_CONTROL_H_
