// What the tests of the host store share.

#ifndef TIDEGATE_TESTS_OFFLOAD_HOST_HELPERS_H_
#define TIDEGATE_TESTS_OFFLOAD_HOST_HELPERS_H_

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <memory>
#include <span>
#include <string>

#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

inline constexpr Bytes kPage = 4_KiB;

inline void Fill(std::span<std::byte> bytes, char value) {
  std::ranges::fill(bytes, static_cast<std::byte>(value));
}

inline bool IsAll(std::span<const std::byte> bytes, char value) {
  return std::ranges::all_of(bytes, [=](std::byte b) { return static_cast<char>(b) == value; });
}

// Does what Offloader::TakeWrites() does, and returns whether the home had been written.
inline bool TakeWrites(MappedHome& home) {
  const internal::TouchedPages touched = Must(internal::HomeAccess::Touched(home));
  EXPECT_OK(internal::HomeAccess::Commit(home, touched));
  return !touched.written.empty();
}

inline void Overwrite(MappedHome& home, char value) {
  Fill(home.bytes(), value);
  if (internal::HomeAccess::Tracked(home)) {
    EXPECT_TRUE(TakeWrites(home));
  } else {
    home.Trim();
  }
}

inline std::ptrdiff_t CountMappings() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
}

inline std::ptrdiff_t CountDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

// A runtime whose device is not the host, so that homes are pinned.
inline std::unique_ptr<Runtime> OpenGpu() {
  return Must(Runtime::Open(DeviceChoice{Must(OpenFakeCuda({}, {}))}));
}

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_HOST_HELPERS_H_
