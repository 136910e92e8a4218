// The runtime's device memory, its sharing between processes, and pinned memory.

#include "tidegate/tests/fake_cuda/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <set>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/emulated_gpu/runtime/shared_file.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

using fake_cuda::Extent;
using fake_cuda::FindBlock;
using fake_cuda::Locate;
using fake_cuda::ToHandle;
using Kind = fake_cuda::Place::Kind;

struct Memory {
  // By address, what cudaMalloc and cudaIpcOpenMemHandle returned.
  std::map<CUdeviceptr, SharedRange> allocated;
  std::map<CUdeviceptr, SharedRange> opened;
  // What cudaHostAlloc returned.
  std::set<void*> pinned;
};

Memory& memory() { return Shared<Memory>(); }

// Waits for the memory's device first, as the real runtime does.
CUresult FreeWhenIdle(CUdeviceptr address) {
  fake_cuda::DrainStreams(Locate(address, 1).device);
  return EMULATED_DRIVER(MemFree, 3020)(address);
}

CUresult Register(void* start, size_t size) {
  return EMULATED_DRIVER(MemHostRegister, 6050)(start, size, CU_MEMHOSTREGISTER_PORTABLE);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return Enter(__func__, Needs::kContext, [&] {
    *total = Shared<fake_cuda::Driver>().options.device_memory;
    *free = *total - fake_cuda::UsedBytes(fake_cuda::CurrentDevice());
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    *pointer = nullptr;
    if (size == 0) return CUDA_SUCCESS;
    CUdeviceptr address = 0;
    const CUresult result = EMULATED_DRIVER(MemAlloc, 3020)(&address, size);
    if (result != CUDA_SUCCESS) return result;
    // Shareable from the start, since the bytes cannot move once streams use them.
    const SharedRange range = memory().allocated[address] = OwnRange(address, size);
    void* bytes = MapShared(range, Locate(address, size).bytes);
    fake_cuda::Require(bytes != nullptr, "too many mappings");
    // As in the driver, the start of new memory is spoilt.
    std::memset(bytes, 0xCD, std::min<size_t>(size, 4096));
    *pointer = ToHandle<void*>(address);
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaFree(void* pointer) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    if (pointer == nullptr) return CUDA_SUCCESS;
    const auto allocation = memory().allocated.extract(ToAddress(pointer));
    if (!allocation) return CUDA_ERROR_INVALID_VALUE;
    const CUresult result = FreeWhenIdle(allocation.key());
    Discard(allocation.mapped());
    return result;
  });
}

// The handle names the whole allocation. A mapping made with cuMemMap has none.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return Enter(__func__, Needs::kContext, [&] {
    const std::optional<Extent> block = FindBlock(ToAddress(pointer), Kind::kPlain);
    if (!block || !memory().allocated.contains(block->address)) return cudaErrorInvalidValue;
    *handle = ToIpcHandle<cudaIpcMemHandle_t>(memory().allocated[block->address]);
    return cudaSuccess;
  });
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle,
                                 unsigned int /*flags*/) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    const SharedRange range = FromIpcHandle(handle);
    if (range.size == 0) return CUDA_ERROR_INVALID_VALUE;
    if (IsOwn(range)) return CUDA_ERROR_INVALID_CONTEXT;
    CUdeviceptr address = 0;
    const CUresult result = fake_cuda::AllocateUncharged(&address, range.size);
    if (result != CUDA_SUCCESS) return result;
    std::byte* bytes = Locate(address, range.size).bytes;
    if (MapShared(range, bytes) == nullptr) {
      EMULATED_DRIVER(MemFree, 3020)(address);
      return CUDA_ERROR_MAP_FAILED;
    }
    memory().opened[address] = range;
    *pointer = ToHandle<void*>(address);
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    if (memory().opened.erase(ToAddress(pointer)) == 0) return CUDA_ERROR_INVALID_VALUE;
    return FreeWhenIdle(ToAddress(pointer));
  });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned int /*flags*/) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    *pointer = nullptr;
    if (size == 0) return CUDA_SUCCESS;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    const CUresult result = Register(start, size);
    if (result == CUDA_SUCCESS) {
      memory().pinned.insert(*pointer = start);
    } else {
      munmap(start, size);
    }
    return result;
  });
}

cudaError_t cudaFreeHost(void* pointer) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    if (pointer == nullptr) return CUDA_SUCCESS;
    if (memory().pinned.erase(pointer) == 0) return CUDA_ERROR_INVALID_VALUE;
    for (int device = 0; IsDevice(device); ++device) fake_cuda::DrainStreams(device);
    const size_t size = FindBlock(ToAddress(pointer), Kind::kPinned)->size;
    const CUresult result = EMULATED_DRIVER(MemHostUnregister, 4000)(pointer);
    munmap(pointer, size);
    return result;
  });
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned int /*flags*/) {
  return Enter(__func__, Needs::kRelaxed,
               [&] { return size == 0 ? CUDA_ERROR_INVALID_VALUE : Register(pointer, size); });
}

cudaError_t cudaHostUnregister(void* pointer) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    if (!FindBlock(ToAddress(pointer), Kind::kPinned)) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
    return EMULATED_DRIVER(MemHostUnregister, 4000)(pointer);
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return Enter(__func__, Needs::kContext, [&] {
    const fake_cuda::Place place = Locate(ToAddress(pointer), 1);
    void* address = ToHandle<void*>(place.address);
    *attributes = {.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
    if (place.on_device()) *attributes = {cudaMemoryTypeDevice, place.device, address, nullptr};
    if (place.kind == Kind::kPinned)
      *attributes = {cudaMemoryTypeHost, place.device, address, address};
    return cudaSuccess;
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
