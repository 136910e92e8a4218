// A runtime of the C interface over the stand-in driver, inside a program with streams of its own.

#ifndef TIDEGATE_TESTS_EMBED_ADAPTERS_TORCH_CCCL_FIXTURE_H_
#define TIDEGATE_TESTS_EMBED_ADAPTERS_TORCH_CCCL_FIXTURE_H_

#include <atomic>
#include <cstdint>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tidegate.h"

namespace tidegate::test {

class CudaAdapterTest : public testing::Test {
 protected:
  static constexpr uint64_t kSize = 1 << 20;
  static constexpr uint64_t kBudget = 16 * kSize;

  ~CudaAdapterTest() override {
    OpenGate();
    for (CUstream stream : {main_, side_}) cu_.StreamSynchronize(stream);
    for (tg_runtime* const runtime : opened_) EXPECT_EQ(tg_runtime_close(runtime), TG_OK);
    for (CUstream stream : {main_, side_}) cu_.StreamDestroy(stream);
  }

  tg_runtime* Open(const char* device, int32_t foreign_streams = TG_IMPORT_LAZY) {
    const tg_runtime_options options = {.struct_size = sizeof(options),
                                        .device = device,
                                        .budget = kBudget,
                                        .foreign_streams = foreign_streams};
    EXPECT_EQ(tg_runtime_open(&options, &opened_.emplace_back()), TG_OK) << tg_last_error();
    return opened_.back();
  }

  static tg_memory_stats Stats(tg_runtime* runtime) {
    tg_memory_stats stats = {.struct_size = sizeof(stats)};
    EXPECT_EQ(tg_pool_stats(runtime, -1, &stats), TG_OK);
    return stats;
  }

  // Holds the stream's later work until OpenGate().
  void Gate(CUstream stream) {
    const auto wait = [](void* open) { static_cast<std::atomic<bool>*>(open)->wait(false); };
    EXPECT_EQ(tg_run_on_stream(runtime_, stream, wait, &open_), TG_OK);
  }
  void OpenGate() {
    open_ = true;
    open_.notify_all();
  }

  void Fill(CUstream stream, void* address, uint8_t value) {
    EXPECT_EQ(tg_fill(runtime_, stream, address, value, kSize), TG_OK) << tg_last_error();
    cu_.StreamSynchronize(stream);
  }
  bool Holds(CUstream stream, const void* address, uint8_t value) {
    std::vector<uint8_t> bytes(kSize);
    EXPECT_EQ(tg_copy(runtime_, stream, bytes.data(), address, kSize), TG_OK) << tg_last_error();
    cu_.StreamSynchronize(stream);
    return bytes == std::vector<uint8_t>(kSize, value);
  }

  // The test's environment puts the stand-in first on the search path.
  const HostProgram cu_{"libcuda.so.1"};
  CUstream main_ = cu_.NewStream();
  CUstream side_ = cu_.NewStream();
  std::vector<tg_runtime*> opened_;
  tg_runtime* const runtime_ = Open("cuda:0");
  std::atomic<bool> open_ = false;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_EMBED_ADAPTERS_TORCH_CCCL_FIXTURE_H_
