#include "tidegate/tests/fake_cuda/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>

#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::fake_cuda {

namespace {

// The memory behind a handle, which is counted until both the handle and its mapping are gone.
struct Physical {
  int device = 0;
  size_t size = 0;
  bool was_mapped = false;
  bool rdma = false;
  bool exportable = false;
};

}  // namespace

// One allocation, mapping or registration.
struct Block {
  Place::Kind kind = Place::Kind::kPlain;
  int device = 0;
  size_t size = 0;
  std::shared_ptr<Physical> physical;
  // The devices that were given access to a mapping.
  std::set<int> access;
};

namespace {

using Kind = Place::Kind;

constexpr size_t kPage = 4096;
constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Device addresses, and their shadow, inside one mmap.
struct Region {
  size_t size = 0;
  size_t shadow_offset = 0;
  std::span<std::byte> mapping;
  bool reserved = false;
};

struct Memory {
  std::map<CUdeviceptr, Region> regions;
  std::map<CUdeviceptr, std::shared_ptr<Block>> blocks;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  CUmemGenericAllocationHandle next_handle = 1;
  std::array<uint64_t, kMostDevices> device_bytes{};
  uint64_t pinned_bytes = 0;
};

Memory& memory() { return Shared<Memory>(); }
const Options& options() { return Shared<Driver>().options; }

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
size_t SizeOf(const Region& region) { return region.size; }
size_t SizeOf(const std::shared_ptr<Block>& block) { return block->size; }

// The last entry that overlaps the range, or null.
template <typename Map>
Map::value_type* Overlapping(Map& map, CUdeviceptr address, size_t size = 1) {
  auto entry = map.lower_bound(address + size);
  if (entry == map.begin()) return nullptr;
  --entry;
  return entry->first + SizeOf(entry->second) > address ? &*entry : nullptr;
}

std::byte* Shadow(CUdeviceptr address) {
  const auto* region = Overlapping(memory().regions, address);
  return ToHandle<std::byte*>(address + (region == nullptr ? 0 : region->second.shadow_offset));
}

CUresult AddRegion(CUdeviceptr* address, size_t size, size_t alignment, bool reserved) {
  if (size > size_t{1} << 46) return CUDA_ERROR_OUT_OF_MEMORY;
  // The extra page faults on a kernel that runs past the end.
  const size_t offset = RoundUp(size, kPage);
  const size_t length = alignment + (2 * offset) + kPage;
  void* start = mmap(nullptr, length, PROT_NONE, kPrivate, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = RoundUp(reinterpret_cast<uintptr_t>(start), alignment);
  memory().regions[*address] = {.size = size,
                                .shadow_offset = offset,
                                .mapping = {static_cast<std::byte*>(start), length},
                                .reserved = reserved};
  return CUDA_SUCCESS;
}

void RemoveRegion(CUdeviceptr address) {
  const std::span<std::byte> mapping = memory().regions[address].mapping;
  munmap(mapping.data(), mapping.size());
  memory().regions.erase(address);
}

// Null if the device is full.
std::shared_ptr<Physical> Charge(int device, size_t size) {
  uint64_t& used = memory().device_bytes[device];
  if (size > options().device_memory || used > options().device_memory - size) return nullptr;
  used += size;
  auto physical = std::make_shared<Physical>(Physical{.device = device, .size = size});
  return {physical.get(), [physical, &used](Physical* /*alias*/) { used -= physical->size; }};
}

void AddDeviceBlock(CUdeviceptr address, Kind kind, const std::shared_ptr<Physical>& physical) {
  const size_t size = physical->size;
  Require(mprotect(Shadow(address), size, PROT_READ | PROT_WRITE) == 0, "too many mappings");
  // New memory is not cleared. Spoiling only its start leaves large blocks free of cost.
  std::memset(Shadow(address), 0xCD, std::min(size, kPage));
  memory().blocks[address] = std::make_shared<Block>(
      Block{.kind = kind, .device = physical->device, .size = size, .physical = physical});
}

CUresult AddPlainBlock(CUdeviceptr* address, const std::shared_ptr<Physical>& physical) {
  const CUresult result = AddRegion(address, physical->size, kPage, /*reserved=*/false);
  if (result == CUDA_SUCCESS) AddDeviceBlock(*address, Kind::kPlain, physical);
  return result;
}

// Returns the block's size.
size_t RemoveBlock(CUdeviceptr address, Kind kind) {
  const auto found = memory().blocks.find(address);
  Require(found != memory().blocks.end() && found->second->kind == kind,
          "the address is not the start of such memory");
  const size_t size = found->second->size;
  observer().Release(CurrentCall(), address, size);
  Require(found->second.use_count() == 1, "queued work still uses the memory");
  memory().blocks.erase(found);
  if (kind == Kind::kPinned) memory().pinned_bytes -= size;
  if (kind == Kind::kPlain) RemoveRegion(address);
  if (kind == Kind::kMapped) {
    Require(mmap(Shadow(address), size, PROT_NONE, kPrivate | MAP_FIXED, -1, 0) != MAP_FAILED,
            "too many mappings");
  }
  return size;
}

bool MayUse(int device, const Block& block) {
  if (block.kind == Kind::kMapped) return block.access.contains(device);
  return block.kind == Kind::kPinned || block.device == device ||
         Shared<Driver>().contexts[device].peers.contains(block.device);
}

void RequireGranules(CUdeviceptr address, size_t size) {
  Require(options().can_map, "the device has no virtual memory management");
  Require(size > 0 && size % options().granularity == 0 && address % options().granularity == 0,
          "the range is not a multiple of the granularity");
}

int DeviceAt(const CUmemLocation& location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location must be a device");
  RequireDevice(location.id);
  return location.id;
}

size_t GranularityOf(const CUmemAllocationProp& properties) {
  const bool rdma = properties.allocFlags.gpuDirectRDMACapable != 0;
  return std::max(options().granularity, rdma ? options().rdma_granularity : 0);
}

CUresult MemAlloc(CUdeviceptr* address, size_t size) {
  Require(size > 0, "the size is 0");
  const std::shared_ptr<Physical> physical = Charge(CurrentDevice(), size);
  return physical == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : AddPlainBlock(address, physical);
}
FAKE_CUDA_EXPORT(MemAlloc, 3020, kRelaxed);

CUresult MemFree(CUdeviceptr address) {
  RemoveBlock(address, Kind::kPlain);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemFree, 3020, kRelaxed);

CUresult MemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                     CUmemAllocationGranularity_flags /*option*/) {
  DeviceAt(properties->location);
  *granularity = GranularityOf(*properties);
  return options().can_map ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}
FAKE_CUDA_EXPORT(MemGetAllocationGranularity, 10020, kInit);

// NOLINTBEGIN(google-runtime-int): the driver's flags.
CUresult MemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                           unsigned long long flags) {
  RequireGranules(hint, size);
  Require(flags == 0 && (alignment == 0 || std::has_single_bit(alignment)),
          "bad flags or alignment");
  return AddRegion(address, size, std::max(alignment, options().granularity), /*reserved=*/true);
}
FAKE_CUDA_EXPORT(MemAddressReserve, 10020, kRelaxed);

CUresult MemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                   const CUmemAllocationProp* properties, unsigned long long flags) {
  RequireGranules(0, size);
  Require(flags == 0 && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, "bad flags or type");
  Require(size % GranularityOf(*properties) == 0,
          "the size is not a multiple of the granularity for these properties");
  const bool rdma = properties->allocFlags.gpuDirectRDMACapable != 0;
  const bool exportable =
      (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) != 0;
  Require(!rdma || options().has_rdma, "the device has no GPUDirect RDMA");
  Require(!exportable || options().has_export, "the device cannot export a file descriptor");
  if (exportable && options().refuses_export) return CUDA_ERROR_NOT_SUPPORTED;
  const std::shared_ptr<Physical> physical = Charge(DeviceAt(properties->location), size);
  if (physical == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  physical->rdma = rdma;
  physical->exportable = exportable;
  *handle = memory().next_handle++;
  memory().handles[*handle] = physical;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemCreate, 10020, kRelaxed);

CUresult MemMap(CUdeviceptr address, size_t size, size_t offset,
                CUmemGenericAllocationHandle handle, unsigned long long flags) {
  RequireGranules(address, size);
  Require(offset == 0 && flags == 0, "the offset and the flags must be 0");
  Require(memory().handles.contains(handle), "the handle was released or never created");
  const std::shared_ptr<Physical>& physical = memory().handles[handle];
  Require(size == physical->size && !physical->was_mapped,
          "the stand-in maps a handle once, whole");
  physical->was_mapped = true;
  const auto* region = Overlapping(memory().regions, address);
  Require(region != nullptr && region->second.reserved &&
              address + size <= region->first + region->second.size,
          "the range is not inside a reservation");
  Require(Overlapping(memory().blocks, address, size) == nullptr, "the range is already mapped");
  AddDeviceBlock(address, Kind::kMapped, physical);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemMap, 10020, kRelaxed);
// NOLINTEND(google-runtime-int)

CUresult MemAddressFree(CUdeviceptr address, size_t size) {
  const auto found = memory().regions.find(address);
  Require(found != memory().regions.end() && found->second.reserved && found->second.size == size,
          "the range is not exactly a reservation");
  Require(Overlapping(memory().blocks, address, size) == nullptr, "the range is still mapped");
  RemoveRegion(address);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemAddressFree, 10020, kRelaxed);

CUresult MemRelease(CUmemGenericAllocationHandle handle) {
  Require(memory().handles.erase(handle) == 1, "the handle was released or never created");
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemRelease, 10020, kRelaxed);

CUresult MemUnmap(CUdeviceptr address, size_t size) {
  Require(RemoveBlock(address, Kind::kMapped) == size, "the range is not exactly one mapping");
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemUnmap, 10020, kRelaxed);

CUresult MemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                      size_t count) {
  for (const CUdeviceptr end = address + size; address < end;) {
    const auto found = memory().blocks.find(address);
    Require(found != memory().blocks.end() && found->second->kind == Kind::kMapped &&
                address + found->second->size <= end,
            "the range is not made of whole mappings");
    Block& block = *found->second;
    if (block.physical->rdma && options().refuses_rdma) return CUDA_ERROR_UNKNOWN;
    for (const CUmemAccessDesc& grant : std::span(grants, count)) {
      Require(grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
              "the stand-in has only read-write");
      const int device = DeviceAt(grant.location);
      if (device != block.device && !options().can_access_peers) return CUDA_ERROR_INVALID_DEVICE;
      block.access.insert(device);
    }
    address += block.size;
  }
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemSetAccess, 10020, kRelaxed);

CUresult MemHostRegister(void* start, size_t size, unsigned int flags) {
  const auto address = reinterpret_cast<CUdeviceptr>(start);
  Require(flags == CU_MEMHOSTREGISTER_PORTABLE, "the memory would be pinned for one context only");
  Require(size > 0 && Overlapping(memory().regions, address, size) == nullptr,
          "the range is not host memory");
  if (Overlapping(memory().blocks, address, size) != nullptr) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  if (memory().pinned_bytes + size > options().pin_limit) return CUDA_ERROR_OUT_OF_MEMORY;
  memory().pinned_bytes += size;
  memory().blocks[address] = std::make_shared<Block>(
      Block{.kind = Kind::kPinned, .device = CurrentDevice(), .size = size});
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemHostRegister, 6050, kRelaxed);

CUresult MemHostUnregister(void* start) {
  RemoveBlock(reinterpret_cast<CUdeviceptr>(start), Kind::kPinned);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(MemHostUnregister, 4000, kRelaxed);

}  // namespace

bool IsMapping(const Block& block) { return block.kind == Kind::kMapped; }

Place Locate(CUdeviceptr address, size_t size) {
  Place place{.address = address, .bytes = Shadow(address), .accessible = true};
  if (Overlapping(memory().regions, address, size) == nullptr &&
      Overlapping(memory().blocks, address, size) == nullptr) {
    return place;
  }
  for (CUdeviceptr at = address; at < address + size;) {
    const auto* found = Overlapping(memory().blocks, at);
    Require(found != nullptr, "part of the range is not allocated, mapped or registered");
    const Block& block = *found->second;
    Require(at == address || (place.kind == Kind::kMapped && block.kind == Kind::kMapped),
            "the range spans two allocations or registrations");
    Require(MayUse(block.device, block), "access to the mapping was never set");
    place.kind = block.kind;
    place.device = block.device;
    place.accessible = place.accessible && MayUse(CurrentDevice(), block);
    place.blocks.push_back(found->second);
    at = found->first + block.size;
  }
  return place;
}

std::optional<CUdeviceptr> TranslateForKernel(CUdeviceptr address) {
  if (Overlapping(memory().regions, address) == nullptr) return std::nullopt;
  const auto* block = Overlapping(memory().blocks, address);
  Require(block == nullptr || MayUse(CurrentDevice(), *block->second),
          "a parameter points to memory to which this device has no access");
  return reinterpret_cast<CUdeviceptr>(Shadow(address));
}

std::optional<Extent> FindBlock(CUdeviceptr address, Kind kind) {
  const auto* found = Overlapping(memory().blocks, address);
  if (found == nullptr || found->second->kind != kind) return std::nullopt;
  return Extent{found->first, found->second->size};
}

CUresult AllocateUncharged(CUdeviceptr* address, size_t size) {
  return AddPlainBlock(
      address, std::make_shared<Physical>(Physical{.device = CurrentDevice(), .size = size}));
}

uint64_t UsedBytes(int device) { return memory().device_bytes[device]; }

// Mappings and handles belong to no context, and stay.
void ResetMemory(int device) {
  for (auto next = memory().blocks.begin(); next != memory().blocks.end();) {
    const auto& [address, block] = *next++;
    if (block->device == device && block->kind != Kind::kMapped) RemoveBlock(address, block->kind);
  }
}

void CountMemory(Usage& usage) {
  for (const uint64_t bytes : memory().device_bytes) usage.device_bytes += bytes;
  usage.pinned_bytes = memory().pinned_bytes;
  for (const auto& [address, block] : memory().blocks) {
    if (block->kind != Kind::kMapped) continue;
    if (block->physical->rdma) usage.rdma_bytes += block->size;
    if (block->physical->exportable) usage.exportable_bytes += block->size;
  }
}

}  // namespace tidegate::fake_cuda
