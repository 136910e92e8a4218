// Built once for each version of CCCL, and called through that version's own wrappers.

#include "tidegate/adapters/cccl.h"

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/adapters/cccl_thrust.h"
#include "tidegate/tests/embed/adapters/torch_cccl_fixture.h"

namespace tidegate::test {
namespace {

using cuda::mr::device_accessible;

static_assert(CCCL_VERSION / 1000 == 3000 + TG_CCCL_MINOR, "the other CCCL was found first");
static_assert(!cuda::has_property<CcclResource, cuda::mr::host_accessible>);

#if TG_CCCL_MINOR == 0
static_assert(cuda::mr::resource_with<CcclResource, device_accessible>);
static_assert(cuda::mr::async_resource_with<CcclResource, device_accessible>);
using Ref = cuda::mr::async_resource_ref<device_accessible>;

void* Allocate(Ref ref, CUstream stream, size_t size, size_t alignment) {
  return ref.allocate_async(size, alignment, stream);
}
void Free(Ref ref, CUstream stream, void* address, size_t size, size_t alignment) {
  ref.deallocate_async(address, size, alignment, stream);
}
void* AllocateSync(Ref ref, size_t size, size_t alignment) { return ref.allocate(size, alignment); }
void FreeSync(Ref ref, void* address, size_t size, size_t alignment) {
  ref.deallocate(address, size, alignment);
}
#else
static_assert(cuda::mr::synchronous_resource_with<CcclResource, device_accessible>);
static_assert(cuda::mr::resource_with<CcclResource, device_accessible>);
using Ref = cuda::mr::resource_ref<device_accessible>;

void* Allocate(Ref ref, CUstream stream, size_t size, size_t alignment) {
  return ref.allocate(stream, size, alignment);
}
void Free(Ref ref, CUstream stream, void* address, size_t size, size_t alignment) {
  ref.deallocate(stream, address, size, alignment);
}
void* AllocateSync(Ref ref, size_t size, size_t alignment) {
  return ref.allocate_sync(size, alignment);
}
void FreeSync(Ref ref, void* address, size_t size, size_t alignment) {
  ref.deallocate_sync(address, size, alignment);
}
#endif

class CcclTest : public CudaAdapterTest {
 protected:
  CcclResource resource_{runtime_};
};

TEST_F(CcclTest, OnlyTheSameStreamReusesMemoryThatIsStillInUse) {
  Gate(main_);
  void* const first = Allocate(resource_, main_, kSize, 256);
  Free(resource_, main_, first, kSize, 256);
  void* const for_anyone = AllocateSync(resource_, kSize, 256);
  void* const second = Allocate(resource_, main_, kSize, 256);
  EXPECT_NE(for_anyone, first);
  EXPECT_EQ(second, first);
  FreeSync(resource_, for_anyone, kSize, 256);
  Free(resource_, main_, second, kSize, 256);
  EXPECT_EQ(Stats(runtime_).live, 0);
}

TEST_F(CcclTest, AFreeOnAnotherStreamCoversThatStreamsWork) {
  void* const copy = Allocate(resource_, side_, kSize, 256);
  void* const source = Allocate(resource_, main_, kSize, 256);
  Fill(main_, source, 1);
  Gate(side_);
  ASSERT_EQ(tg_copy(runtime_, side_, copy, source, kSize), TG_OK);
  Free(resource_, side_, source, kSize, 256);
  void* const next = Allocate(resource_, main_, kSize, 256);
  Fill(main_, next, 2);
  OpenGate();
  EXPECT_TRUE(Holds(side_, copy, 1));
  Free(resource_, main_, next, kSize, 256);
  Free(resource_, side_, copy, kSize, 256);
}

TEST_F(CcclTest, EveryAlignmentHoldsAndACopyFreesIt) {
  CcclResource copy = resource_;
  EXPECT_TRUE(copy == resource_);
  EXPECT_TRUE(CcclResource(runtime_) != resource_);
  void* const offset = Allocate(resource_, main_, 256, 256);
  for (size_t alignment = 1; alignment <= 2 * kSize; alignment *= 8) {
    const std::vector<void*> blocks = {Allocate(resource_, main_, kSize, alignment),
                                       Allocate(resource_, main_, kSize, alignment),
                                       AllocateSync(resource_, kSize, alignment)};
    for (uint8_t i = 0; i < 3; ++i) {
      EXPECT_EQ(reinterpret_cast<uintptr_t>(blocks[i]) % alignment, 0);
      Fill(main_, blocks[i], i);
    }
    for (uint8_t i = 0; i < 3; ++i) EXPECT_TRUE(Holds(main_, blocks[i], i));
    Free(copy, main_, blocks[0], kSize, alignment);
    Free(copy, main_, blocks[1], kSize, alignment);
    FreeSync(copy, blocks[2], kSize, alignment);
    EXPECT_EQ(Stats(runtime_).live, 256);
  }
  Free(resource_, main_, offset, 256, 256);
}

TEST_F(CcclTest, BadRequestsAreThrownAndBadFreesAreNamed) {
  EXPECT_THROW(resource_.allocate(main_, kBudget + 1), std::bad_alloc);
  EXPECT_THROW(resource_.allocate(main_, SIZE_MAX - 256, 1024), std::bad_alloc);
  EXPECT_THROW(resource_.allocate_sync(1, 768), std::invalid_argument);
  EXPECT_THROW(CcclResource(nullptr).allocate_sync(1), std::runtime_error);
  EXPECT_EQ(resource_.allocate(main_, 0, 1024), nullptr);
  void* const address = resource_.allocate(main_, 1, 1024);
  resource_.deallocate(main_, address, 1, 1024);
  testing::internal::CaptureStderr();
  resource_.deallocate(main_, address, 1, 1024);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("already freed"), std::string::npos);
}

TEST_F(CcclTest, ThrustsAllocatorFreesInItsStreamsOrder) {
  ThrustResource on_main(resource_, main_);
  ThrustAllocator<int> allocator(&on_main);
  Gate(main_);
  const thrust::device_ptr<int> numbers = allocator.allocate(kSize);
  EXPECT_EQ(Stats(runtime_).live, kSize * sizeof(int));
  allocator.deallocate(numbers, kSize);
  void* const elsewhere = Allocate(resource_, side_, kSize, 256);
  void* const same = Allocate(resource_, main_, kSize, 256);
  EXPECT_NE(elsewhere, numbers.get());
  EXPECT_EQ(same, numbers.get());
  Free(resource_, side_, elsewhere, kSize, 256);
  Free(resource_, main_, same, kSize, 256);
}

}  // namespace
}  // namespace tidegate::test
