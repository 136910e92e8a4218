// A runtime's pool as ONNX Runtime's allocator for the CPU, so that its sessions share one budget.
//
//   tidegate::OnnxAllocator allocator(runtime, Ort::GetApi());
//   env.RegisterAllocator(&allocator);
//   options.AddConfigEntry("session.use_env_allocators", "1");
//
// Without the last line a session keeps its own arena, and says nothing. The allocator must outlive
// the environment, the sessions and their outputs, and the runtime must outlive it.
//
// It needs C++17 and your own ONNX Runtime, and costs what the C interface does. Thread-safe.

#ifndef TIDEGATE_EMBED_ADAPTERS_ONNXRUNTIME_H_
#define TIDEGATE_EMBED_ADAPTERS_ONNXRUNTIME_H_

#include <onnxruntime_c_api.h>

#include <cstddef>
#include <cstdio>
#include <stdexcept>
#include <string>

#include "tidegate/tidegate.h"

namespace tidegate {

class OnnxAllocator final : public OrtAllocator {
 public:
  // Throws std::runtime_error unless the runtime is open and the processor can reach its device.
  OnnxAllocator(tg_runtime* runtime, const OrtApi& api)
      : OrtAllocator{}, runtime_(runtime), api_(api) {
    tg_device_info device{};
    device.struct_size = sizeof(device);
    if (tg_runtime_device(runtime, &device) != TG_OK) throw std::runtime_error(tg_last_error());
    if (device.host_accessible == 0) {
      throw std::runtime_error(std::string("the processor cannot reach the memory of ") +
                               &device.name[0] + ". Open the runtime on the device \"host\".");
    }
    // The other kind, OrtArenaAllocator, is only for ONNX Runtime's own arenas.
    if (OrtStatus* error = api.CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &info_)) {
      const std::string message = api.GetErrorMessage(error);
      api.ReleaseStatus(error);
      throw std::runtime_error(message);
    }
    version = ORT_API_VERSION;
    Alloc = Reserve = &Allocate;
    Free = &Deallocate;
    Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* { return Of(self).info_; };
  }
  OnnxAllocator(const OnnxAllocator&) = delete;
  OnnxAllocator& operator=(const OnnxAllocator&) = delete;
  ~OnnxAllocator() { api_.ReleaseMemoryInfo(info_); }

 private:
  static const OnnxAllocator& Of(const OrtAllocator* self) {
    return *static_cast<const OnnxAllocator*>(self);
  }

  // ONNX Runtime would write through a null pointer. Its own allocators throw, and it turns the
  // exception into the status of the call.
  static void* Allocate(OrtAllocator* self, std::size_t size) {
    void* address = nullptr;
    if (tg_pool_allocate_sync(Of(self).runtime_, size, &address) == TG_OK) return address;
    throw std::runtime_error(tg_last_error());
  }

  // Frees run in destructors. After a fork or at exit, the memory just stays.
  static void Deallocate(OrtAllocator* self, void* address) noexcept {
    if (tg_pool_free_sync(Of(self).runtime_, address) != TG_INVALID_ARGUMENT) return;
    std::fprintf(stderr, "tidegate: an OnnxAllocator cannot free: %s\n", tg_last_error());
  }

  tg_runtime* const runtime_;
  const OrtApi& api_;
  OrtMemoryInfo* info_ = nullptr;
};

}  // namespace tidegate

#endif  // TIDEGATE_EMBED_ADAPTERS_ONNXRUNTIME_H_
