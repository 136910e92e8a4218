// The stand-in's device memory and registered host memory. REQUIRES: the driver's mutex is held.
//
// A device address is reserved and never made accessible, so the processor faults on it. The bytes
// are in a shadow of the same size, which only work on a stream is given.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_MEMORY_H_
#define TIDEGATE_TESTS_FAKE_CUDA_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::fake_cuda {

struct Block;

// Whether cuMemMap made it.
bool IsMapping(const Block& block);

// What lies behind a range of addresses.
struct Place {
  enum class Kind : uint8_t { kPageable, kPinned, kPlain, kMapped };

  bool on_device() const { return kind == Kind::kPlain || kind == Kind::kMapped; }

  Kind kind = Kind::kPageable;
  int device = 0;
  CUdeviceptr address = 0;
  // Where the processor finds the bytes.
  std::byte* bytes = nullptr;
  // Whether the current device's kernels may use all of it.
  bool accessible = false;
  // Giving any of these back aborts while the Place exists.
  std::vector<std::shared_ptr<Block>> blocks;
};

// Aborts unless the range is all of one kind and, on a device, all usable.
Place Locate(CUdeviceptr address, size_t size);

// The shadow of a device address, mapped or not; nothing for any other number. Aborts if it is
// memory that the current device may not use.
std::optional<CUdeviceptr> TranslateForKernel(CUdeviceptr address);

struct Extent {
  CUdeviceptr address = 0;
  size_t size = 0;
};

// The whole allocation, mapping or registration that holds the address, if it is of that kind.
std::optional<Extent> FindBlock(CUdeviceptr address, Place::Kind kind);

// Like cuMemAlloc on the current device, for memory that another process has paid for.
CUresult AllocateUncharged(CUdeviceptr* address, size_t size);

uint64_t UsedBytes(int device);
void ResetMemory(int device);
void CountMemory(Usage& usage);

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_MEMORY_H_
