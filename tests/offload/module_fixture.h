// A checked runtime on the host, and short ways to make and read small parameters.

#ifndef TIDEGATE_TESTS_OFFLOAD_MODULE_FIXTURE_H_
#define TIDEGATE_TESTS_OFFLOAD_MODULE_FIXTURE_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/offload/offload_module.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

using Words = std::vector<uint32_t>;

inline HostTensor Host(Words words, Dtype dtype = Dtype::kU32) {
  const Shape shape = {static_cast<int64_t>(words.size())};
  return Must(HostTensor::Adopt(dtype, shape, std::move(words)));
}

inline Parameter Pair(const ParameterOptions& options = {}) { return {Dtype::kU32, {2}, options}; }

// Copy() takes a blob, which a read-only tensor does not give out.
inline absl::Status Download(Runtime& runtime, const HostBuffer& to, const Tensor& from,
                             const Stream& stream) {
  TG_ASSIGN_OR_RETURN(const TensorReadView source, from.Read(stream));
  TG_ASSIGN_OR_RETURN(const WriteView target, to.Write(stream));
  if (from.empty()) return absl::OkStatus();
  return runtime.backend().Copy(stream.handle(), target.data(), source.data(), from.size());
}

class ModuleFixture : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(runtime->checker()->races(), 0); }

  absl::Status LoadMap(TensorMap tensors, const LoadOptions& options = {}) {
    return Load(root, MapProvider(std::move(tensors)), *runtime, stream, options);
  }
  template <typename T = uint32_t>
  std::vector<T> Value(const Parameter& parameter) const {
    return Must(Must(parameter.Get(stream)).Value(stream)).ToVector<T>();
  }
  Bytes Live() const { return runtime->pool().stats().live; }

  ScratchFolder folder;
  std::unique_ptr<Runtime> runtime =
      Must(Runtime::Open("host", {.budget = 16_KiB, .granule = 4_KiB, .check = true}));
  Stream stream = Must(runtime->NewStream("compute"));
  Module root;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_MODULE_FIXTURE_H_
