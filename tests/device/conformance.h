// What every Backend must do. To run it on one, depend on this library and write
//
//   INSTANTIATE_TEST_SUITE_P(Mine, BackendTest, testing::Values(Subject{.open = OpenMine}));
//
// and the same for GatedBackendTest, whose tests block a stream inside a host function and so need
// streams that run on their own. BackendTest waits only by querying events.

#ifndef TIDEGATE_TESTS_DEVICE_CONFORMANCE_H_
#define TIDEGATE_TESTS_DEVICE_CONFORMANCE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate::test {

struct Subject {
  std::string name;
  // kUnavailable skips the tests if `optional`. Those that need two devices skip with one.
  std::function<absl::StatusOr<std::shared_ptr<Backend>>()> open;
  bool optional = false;
  // Whether a second backend's streams can be imported.
  bool shares_streams = false;

  friend std::ostream& operator<<(std::ostream& out, const Subject& subject) {
    return out << subject.name;
  }
};

extern const Kernel kAffine;

// Makes resources, and gives them all back after the test once its streams are idle. A real driver
// may wait for the device in any of the makers, so a test calls them before it holds a stream.
class BackendFixture : public testing::Test {
 protected:
  // One page of words.
  static constexpr size_t kWords = 1024;
  static constexpr Bytes kSize = Bytes(kWords * sizeof(uint32_t));
  using Words = std::vector<uint32_t>;

  void TearDown() override;

  StreamHandle NewStream(int device = 0);
  EventHandle NewEvent(int device = 0);
  EventHandle NewTimedEvent(int device = 0);
  // kSize bytes each. The host memory is pinned, and each of its words is `value`.
  std::byte* NewMemory(int device = 0);
  std::span<uint32_t> NewPinned(uint32_t value = 0);
  // A reserved range, and one granule that is mapped too.
  std::byte* NewRange(Bytes size, int device = 0);
  std::byte* NewMapped(int device = 0);

  DeviceInfo Info(int device = 0);
  void Await(EventHandle event);
  void Finish(StreamHandle stream);
  absl::Status LaunchAffine(StreamHandle stream, std::byte* words, uint32_t factor, uint32_t offset,
                            Grid grid = {.blocks = 3, .threads_per_block = 32});
  // kSize bytes, after the stream's work.
  Words Read(StreamHandle stream, const std::byte* address);
  static Words All(uint32_t value);

  std::shared_ptr<Backend> backend_;

 private:
  std::vector<StreamHandle> streams_;
  std::vector<std::function<absl::Status()>> releases_;
};

class BackendTest : public BackendFixture, public testing::WithParamInterface<Subject> {
 protected:
  void SetUp() override;
};

class GatedBackendTest : public BackendTest {};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_DEVICE_CONFORMANCE_H_
