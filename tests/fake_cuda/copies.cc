// Copies and fills. They block the caller wherever CUDA says that they must.

#include <cstddef>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

using Kind = Place::Kind;

CUresult Transfer(const Place& to, const Place& from, size_t size, CUstream stream) {
  Require(to.bytes + size <= from.bytes || from.bytes + size <= to.bytes, "the ranges overlap");
  Operation copy{.work = [to = to.bytes, from = from.bytes, size] { std::memcpy(to, from, size); },
                 .memory = to.blocks};
  copy.memory.insert(copy.memory.end(), from.blocks.begin(), from.blocks.end());
  copy.footprint.label = CurrentCall();
  // The caller is done with pageable memory when the call returns.
  if (from.kind != Kind::kPageable) copy.footprint.accesses.push_back({from.address, size, false});
  if (to.kind != Kind::kPageable) copy.footprint.accesses.push_back({to.address, size, true});
  copy.late = Shared<Driver>().options.late_copies &&
              (from.kind == Kind::kPinned || to.kind == Kind::kPinned);
  // A graph keeps only the addresses, so nothing is staged and nobody blocks.
  const bool captured = IsCapturing(*UseStream(stream));
  if (!captured && from.kind == Kind::kPageable && to.on_device()) {
    // The driver stages pageable memory before it returns.
    copy.work = [to = to.bytes, staged = std::vector(from.bytes, from.bytes + size)] {
      std::memcpy(to, staged.data(), staged.size());
    };
  }
  const CUresult result = Enqueue(stream, std::move(copy));
  if (!captured && (to.kind == Kind::kPageable || (!to.on_device() && !from.on_device()))) {
    Synchronize(stream);
  }
  return result;
}

CUresult MemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  const Place target = Locate(to, size);
  const Place source = Locate(from, size);
  const auto reachable = [](const Place& place) {
    return place.accessible || place.kind != Kind::kMapped;
  };
  Require(!target.on_device() || !source.on_device() || (reachable(target) && reachable(source)),
          "a peer's mapping needs access or cuMemcpyPeerAsync");
  return Transfer(target, source, size, stream);
}
FAKE_CUDA_EXPORT(MemcpyAsync, 4000, kContext);

CUresult MemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                         CUcontext from_context, size_t size, CUstream stream) {
  const Place target = Locate(to, size);
  const Place source = Locate(from, size);
  Require(target.on_device() && target.device == DeviceOf(to_context) && source.on_device() &&
              source.device == DeviceOf(from_context),
          "the memory is not in the context that is named");
  Require(!IsCapturing(*UseStream(stream)), "a peer copy cannot be captured");
  return Transfer(target, source, size, stream);
}
FAKE_CUDA_EXPORT(MemcpyPeerAsync, 4000, kContext);

CUresult MemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  const Place target = Locate(to, size);
  Require(target.on_device() && target.accessible, "the range is not memory of this device");
  return Enqueue(stream, {.work = [=, bytes = target.bytes] { std::memset(bytes, value, size); },
                          .memory = target.blocks,
                          .footprint = {std::string(CurrentCall()), {{to, size, true}}}});
}
FAKE_CUDA_EXPORT(MemsetD8Async, 3020, kContext);

// NOLINTNEXTLINE(readability-non-const-parameter): the driver's signature.
CUresult PointerGetAttributes(unsigned int count, CUpointer_attribute* attributes, void** values,
                              CUdeviceptr address) {
  const Place place = Locate(address, 1);
  const bool known = place.kind != Kind::kPageable;
  for (unsigned int i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      const unsigned int type = place.on_device() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
      *static_cast<unsigned int*>(values[i]) = known ? type : 0;
    } else {
      Require(attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
              "the attribute is not in the stand-in");
      *static_cast<int*>(values[i]) = known ? place.device : CU_DEVICE_INVALID;
    }
  }
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(PointerGetAttributes, 7000, kContext);

}  // namespace
}  // namespace tidegate::fake_cuda
