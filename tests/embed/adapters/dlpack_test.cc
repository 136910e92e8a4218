#include "tidegate/adapters/dlpack.h"

#include <array>
#include <cstdint>
#include <cstdlib>
#include <thread>
#include <vector>

#include "tidegate/tests/embed/adapters/dlpack_pmr_fixture.h"

namespace tidegate::test {
namespace {

constexpr DLDataType kByte = {kDLUInt, 8, 1};
constexpr int64_t kSize = 4096;

// Another framework's tensor, which counts the calls of its deleter.
template <typename Managed = DLManagedTensorVersioned>
struct Foreign {
  Foreign() {
    if constexpr (requires { managed.version; }) managed.version = {1, 0};
    managed.dl_tensor = {bytes.data(), {kDLCPU, 0}, 2, kByte, shape.data()};
    managed.manager_ctx = &deleted;
    managed.deleter = [](Managed* self) { ++*static_cast<int*>(self->manager_ctx); };
  }

  std::array<uint8_t, kSize> bytes{};
  std::array<int64_t, 2> shape = {kSize / 8, 8};
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set above.
  int deleted = 0;
};

class DlpackTest : public CheckedRuntimeTest {
 protected:
  explicit DlpackTest(const char* device = "host") : CheckedRuntimeTest(device) {}

  tg_dlpack* Allocate(tg_stream stream) {
    tg_dlpack* tensor = nullptr;
    EXPECT_TG_OK(tg_dlpack_allocate(runtime_, kByte, 1, &kSize, stream, &tensor));
    return tensor;
  }
  tg_dlpack* Import(DLManagedTensorVersioned* managed, tg_stream stream) {
    tg_dlpack* tensor = nullptr;
    EXPECT_TG_OK(tg_dlpack_import(runtime_, managed, stream, &tensor));
    return tensor;
  }
  static DLTensor View(tg_dlpack* tensor) {
    DLTensor view;
    EXPECT_TG_OK(tg_dlpack_view(tensor, &view, nullptr));
    return view;
  }
  static DLManagedTensorVersioned* Export(tg_dlpack* tensor, intptr_t consumer) {
    DLManagedTensorVersioned* managed = nullptr;
    EXPECT_TG_OK(tg_dlpack_export(tensor, consumer, &managed));
    return managed;
  }
  static intptr_t Number(tg_stream stream) { return reinterpret_cast<intptr_t>(stream); }
  void Fill(tg_stream stream, void* data, uint8_t value) {
    EXPECT_TG_OK(tg_fill(runtime_, stream, data, value, kSize));
  }
};

TEST_F(DlpackTest, AnExportToTheHostWaitsForTheStreamAndOutlivesTheRuntime) {
  tg_dlpack* const tensor = Allocate(a_);
  Fill(a_, View(tensor).data, 7);
  DLManagedTensor* managed = nullptr;
  ASSERT_EQ(tg_dlpack_export_legacy(tensor, TG_DLPACK_DEFAULT, &managed), TG_OK);
  const DLTensor& view = managed->dl_tensor;
  EXPECT_TG_OK(tg_declare_on_host(runtime_, TG_READ, view.data, kSize, "the consumer"));
  EXPECT_EQ(view.data, View(tensor).data);
  EXPECT_EQ(view.device.device_type, kDLCPU);

  Close();
  DLManagedTensor* late = nullptr;
  EXPECT_TRUE(Fails(tg_dlpack_export_legacy(tensor, 0, &late), TG_FAILED_PRECONDITION, "closed"));
  EXPECT_TG_OK(tg_dlpack_close(tensor));
  EXPECT_EQ(static_cast<const uint8_t*>(view.data)[kSize - 1], 7);
  EXPECT_EQ(view.shape[0], kSize);
  std::thread(managed->deleter, managed).join();
}

TEST_F(DlpackTest, AnImportIsDeletedOnceAfterOurWorkAndEveryConsumers) {
  for (tg_stream slow : {a_, b_}) {
    Foreign foreign;
    tg_dlpack* const tensor = Import(&foreign.managed, a_);
    DLManagedTensorVersioned* const managed = Export(tensor, Number(b_));
    Hold(slow);
    Fill(slow, foreign.bytes.data(), 1);
    EXPECT_TG_OK(tg_dlpack_close(tensor));
    std::thread(managed->deleter, managed).join();
    EXPECT_TG_OK(tg_synchronize(runtime_, slow == a_ ? b_ : a_, -1));
    EXPECT_TG_OK(tg_poll(runtime_));
    EXPECT_EQ(foreign.deleted, 0);
    Finish(slow);
    EXPECT_EQ(foreign.deleted, 1);
  }
}

TEST_F(DlpackTest, AnOldImportGetsStridesAndIsDeletedAfterItsStreamAndRuntimeAreGone) {
  Foreign<DLManagedTensor> foreign;
  tg_dlpack* tensor = nullptr;
  EXPECT_TG_OK(tg_dlpack_import_legacy(runtime_, &foreign.managed, a_, &tensor));
  EXPECT_EQ(View(tensor).strides[0], 8);
  EXPECT_EQ(View(tensor).strides[1], 1);
  EXPECT_TG_OK(tg_stream_retire(runtime_, a_));
  Close();
  EXPECT_EQ(foreign.deleted, 0);
  EXPECT_TG_OK(tg_dlpack_close(tensor));
  EXPECT_EQ(foreign.deleted, 1);
  EXPECT_TRUE(Fails(tg_dlpack_close(tensor), TG_INVALID_ARGUMENT, "was closed"));
}

TEST_F(DlpackTest, AReadOnlyTensorStaysSo) {
  Foreign foreign;
  foreign.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
  foreign.managed.deleter = nullptr;
  tg_dlpack* const tensor = Import(&foreign.managed, a_);
  DLManagedTensorVersioned* const managed = Export(tensor, TG_DLPACK_NO_WAIT);
  EXPECT_EQ(managed->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  managed->deleter(managed);
  DLManagedTensor* old = nullptr;
  EXPECT_TRUE(Fails(tg_dlpack_export_legacy(tensor, 0, &old), TG_FAILED_PRECONDITION, "read-only"));
  EXPECT_TG_OK(tg_dlpack_close(tensor));
}

TEST_F(DlpackTest, SizesCoverScalarsEmptyTensorsAndPackedTypes) {
  const auto size_of = [&](DLDataType type, const std::vector<int64_t>& shape) {
    tg_dlpack* tensor = nullptr;
    EXPECT_TG_OK(tg_dlpack_allocate(runtime_, type, shape.size(), shape.data(), a_, &tensor));
    tg_memory_stats stats = {sizeof(stats)};
    EXPECT_TG_OK(tg_pool_stats(runtime_, -1, &stats));
    EXPECT_TG_OK(tg_dlpack_close(tensor));
    return stats.live;
  };
  EXPECT_EQ(size_of({kDLFloat, 32, 4}, {}), 16);
  EXPECT_EQ(size_of({kDLFloat4_e2m1fn, 4, 1}, {3, 3}), 5);
  EXPECT_EQ(size_of(kByte, {5, 0}), 0);
}

TEST_F(DlpackTest, ABadTensorIsRefusedAndStaysTheCallers) {
  const auto refused = [&](tg_status status, const char* text, void (*spoil)(Foreign<>&)) {
    Foreign foreign;
    spoil(foreign);
    tg_dlpack* tensor = nullptr;
    EXPECT_TRUE(Fails(tg_dlpack_import(runtime_, &foreign.managed, a_, &tensor), status, text));
    EXPECT_EQ(foreign.deleted, 0);
  };
  constexpr tg_status kBad = TG_INVALID_ARGUMENT;
  refused(TG_UNSUPPORTED, "DLPack 2", [](auto& f) { f.managed.version.major = 2; });
  refused(kBad, "-1 dimensions", [](auto& f) { f.managed.dl_tensor.ndim = -1; });
  refused(kBad, "shape is null", [](auto& f) { f.managed.dl_tensor.shape = nullptr; });
  refused(kBad, "data is null", [](auto& f) { f.managed.dl_tensor.data = nullptr; });
  refused(kBad, "no lanes", [](auto& f) { f.managed.dl_tensor.dtype.lanes = 0; });
  refused(kBad, "negative", [](auto& f) { f.shape = {-2, -2}; });
  refused(kBad, "too large", [](auto& f) { f.shape = {int64_t{1} << 32, int64_t{1} << 32}; });
  refused(kBad, "device (2, 0)", [](auto& f) { f.managed.dl_tensor.device = {kDLCUDA, 0}; });
  tg_dlpack* tensor = nullptr;
  EXPECT_TRUE(Fails(tg_dlpack_import(runtime_, nullptr, a_, &tensor), kBad, "is null"));
}

// An exit handler that is older than the library's own runs after the library has stopped.
TEST(DlpackDeathTest, ADeleterMayRunDuringExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    static DLManagedTensorVersioned* managed = nullptr;
    std::atexit([] {
      managed->deleter(managed);
      std::_Exit(7);
    });
    const tg_runtime_options options = {.struct_size = sizeof(options), .device = "cuda:0"};
    tg_runtime* runtime = nullptr;
    tg_dlpack* tensor = nullptr;
    tg_runtime_open(&options, &runtime);
    tg_dlpack_allocate(runtime, kByte, 1, &kSize, nullptr, &tensor);
    tg_dlpack_export(tensor, TG_DLPACK_DEFAULT, &managed);
    tg_dlpack_close(tensor);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the test.
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(7), "^$");
}

class CudaDlpackTest : public DlpackTest {
 protected:
  CudaDlpackTest() : DlpackTest("cuda:0") {}

  bool IsDone(tg_stream stream) { return tg_synchronize(runtime_, stream, 0) == TG_OK; }
};

TEST_F(CudaDlpackTest, TheConsumerFollowsTheProducerAndTheMemoryFollowsTheConsumer) {
  // None, the legacy default stream, and a stream of the consumer's own.
  for (const intptr_t number : {intptr_t{0}, intptr_t{1}, Number(b_)}) {
    auto* const consumer = reinterpret_cast<tg_stream>(number);
    tg_dlpack* const tensor = Allocate(a_);
    void* const data = View(tensor).data;
    Hold(a_);
    Fill(a_, data, 7);
    DLManagedTensorVersioned* const managed = Export(tensor, number);
    EXPECT_EQ(managed->dl_tensor.device.device_type, kDLCUDA);
    EXPECT_TG_OK(tg_dlpack_close(tensor));
    Fill(consumer, data, 8);
    EXPECT_FALSE(IsDone(consumer));
    std::thread(managed->deleter, managed).join();

    tg_dlpack* const next = Allocate(a_);
    EXPECT_NE(View(next).data, data);
    EXPECT_TG_OK(tg_dlpack_close(next));
    Finish(consumer);
    Finish(a_);
  }
}

TEST_F(CudaDlpackTest, NoWaitIssuesNoneAndStillCoversTheTensorsStream) {
  Foreign foreign;
  tg_dlpack* const tensor = Import(&foreign.managed, a_);
  DLManagedTensorVersioned* const managed = Export(tensor, TG_DLPACK_NO_WAIT);
  EXPECT_TG_OK(tg_dlpack_close(tensor));
  tg_sync_stats stats = {sizeof(stats)};
  EXPECT_TG_OK(tg_runtime_stats(runtime_, &stats));
  EXPECT_EQ(stats.events_recorded + stats.waits_issued, 0);
  Finish(a_);
  Hold(a_);
  managed->deleter(managed);
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(foreign.deleted, 0);
  Finish(a_);
  EXPECT_EQ(foreign.deleted, 1);
}

TEST_F(CudaDlpackTest, TheDefaultStreamIsThatOfTheTensorsDevice) {
  tg_stream other = NewStream(1);
  tg_dlpack* const tensor = Allocate(other);
  Hold(other);
  DLManagedTensorVersioned* const managed = Export(tensor, TG_DLPACK_DEFAULT);
  EXPECT_EQ(managed->dl_tensor.device.device_id, 1);
  EXPECT_TG_OK(tg_stream_import(runtime_, 1, nullptr, TG_IMPORT_EAGER));
  EXPECT_FALSE(IsDone(nullptr));
  tg_dlpack* refused = nullptr;
  EXPECT_TRUE(Fails(tg_dlpack_import(runtime_, managed, a_, &refused), TG_INVALID_ARGUMENT,
                    "device (2, 1), but the stream is on (2, 0)"));
  EXPECT_TG_OK(tg_dlpack_close(Import(managed, nullptr)));
  EXPECT_TG_OK(tg_dlpack_close(tensor));
  Finish(nullptr);
}

TEST_F(CudaDlpackTest, ThePerThreadStreamIsRefused) {
  tg_dlpack* const tensor = Allocate(a_);
  DLManagedTensorVersioned* managed = nullptr;
  EXPECT_TRUE(Fails(tg_dlpack_export(tensor, 2, &managed), TG_INVALID_ARGUMENT, "per-thread"));
  EXPECT_TG_OK(tg_dlpack_close(tensor));
}

}  // namespace
}  // namespace tidegate::test
