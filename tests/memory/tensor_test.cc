#include "tidegate/memory/tensor.h"

#include <limits>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/memory/cast_reference.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

using enum Dtype;
using Ints = std::vector<int32_t>;
using Strings = std::vector<std::string>;
constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();

// 0, 1, 2...
Ints Counting(size_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

HostTensor OnHost(const Ints& values) {
  return Must(HostTensor::Adopt(kI32, {std::ssize(values)}, values));
}

class TensorTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { Open({}); }
  void TearDown() override {
    Finish();
    EXPECT_EQ(runtime_->checker()->races(), 0U);
  }

  void Open(RuntimeOptions options) {
    runtime_ = nullptr;
    options.check = true;
    options.sync.polling = Polling::kManual;
    DeviceChoice device;
    if (GetParam() == "Host") {
      device = Must(ChooseDevice("host"));
    } else if (GetParam() == "StandIn") {
      device.backend = Must(OpenFakeCuda());
    } else {
      device.backend = Must(SimBackend::Open({.schedule = SimSchedule::kLastMoment}));
    }
    runtime_ = Must(Runtime::Open(device, options));
    a_ = Must(runtime_->NewStream("a"));
    b_ = Must(runtime_->NewStream("b"));
  }

  void Finish() {
    EXPECT_OK(runtime_->sync().HostWait(a_));
    EXPECT_OK(runtime_->sync().HostWait(b_));
    runtime_->sync().Poll();
  }

  // The simulator cannot be blocked, and puts work off by itself.
  std::unique_ptr<Gate> Hold(const Stream& stream) {
    if (GetParam() == "Simulator") return nullptr;
    return std::make_unique<Gate>(runtime_->backend(), stream.handle());
  }

  TensorContext tensors() { return Must(runtime_->tensors()); }
  Tensor Upload(const Shape& shape) {
    const size_t count = Must(Layout::Contiguous(shape)).element_count();
    return Must(runtime_->Upload(Must(HostTensor::Adopt(kI32, shape, Counting(count))), a_));
  }
  Ints ValueOf(const Tensor& tensor) { return Must(tensor.Value(b_)).ToVector<int32_t>(); }
  // Never from a value that the host kept.
  Ints OnDevice(const Tensor& tensor) {
    const Tensor copy = Must(tensors().New(tensor.dtype(), tensor.shape(), b_));
    EXPECT_OK(copy.CopyFrom(tensor, b_));
    return ValueOf(copy);
  }
  void Zero(const TensorWriteView& view, Bytes size) {
    EXPECT_OK(runtime_->backend().Fill(a_.handle(), view.data(), std::byte{0}, size));
  }

  std::unique_ptr<Runtime> runtime_;
  Stream a_;
  Stream b_;
};
INSTANTIATE_TEST_SUITE_P(On, TensorTest, testing::Values("Host", "Simulator", "StandIn"),
                         [](const auto& info) { return info.param; });

TEST_P(TensorTest, EveryDtypeMakesTheRoundTripAndAllButThePackedOnesTranspose) {
  for (int i = 0; i <= static_cast<int>(kU64); ++i) {
    const auto dtype = static_cast<Dtype>(i);
    const size_t width = BitWidth(dtype);
    std::vector<uint8_t> bytes(width * 2);
    std::iota(bytes.begin(), bytes.end(), 1);
    const Tensor tensor = Must(runtime_->Upload(Must(HostTensor::Adopt(dtype, {2, 8}, bytes)), a_));
    EXPECT_EQ(Must(Must(tensor.Select(0, 1)).Value(b_)).ToVector<uint8_t>(),
              std::vector(bytes.begin() + width, bytes.end()));
    if (width < 8) {
      EXPECT_ERROR(tensor.Transpose(0, 1), kInvalidArgument, "share bytes");
      continue;
    }
    Tensor turned = Must(tensor.Transpose(0, 1));
    ASSERT_OK(turned.MakeContiguous(a_));
    EXPECT_EQ(Must(Must(turned.Transpose(0, 1)).Value(b_)).ToVector<uint8_t>(), bytes);
  }
}

TEST_P(TensorTest, SlicesAndReshapesShareStorage) {
  const Tensor whole = Upload({3, 4});
  EXPECT_TRUE(whole.unique());
  const Tensor columns = Must(whole.Slice(1, 1, 4, 2));
  EXPECT_FALSE(whole.unique());
  EXPECT_TRUE(columns.SharesStorageWith(whole));
  EXPECT_EQ(ValueOf(columns), (Ints{1, 3, 5, 7, 9, 11}));
  EXPECT_EQ(ValueOf(Must(Must(whole.Reshape({6, 2})).Select(0, 4))), (Ints{8, 9}));
  EXPECT_EQ(ValueOf(Must(whole.WithLayout(Must(Layout::Strided({2, 2}, {0, 3}, 1))))),
            (Ints{1, 4, 1, 4}));

  ASSERT_OK(columns.CopyFrom(Upload({3, 2}), b_));
  Zero(Must(Must(whole.Select(0, 1)).Write(a_)), 16_B);
  EXPECT_EQ(ValueOf(whole), (Ints{0, 0, 2, 1, 0, 0, 0, 0, 8, 4, 10, 5}));
}

TEST_P(TensorTest, CopiesMoreAxesThanOneLaunchTakes) {
  Tensor reversed = Upload(Shape(8, 2));
  for (int axis = 0; axis < 4; ++axis) reversed = Must(reversed.Transpose(axis, 7 - axis));
  Ints expected(256);
  for (int i = 0; i < 256; ++i) {
    for (int bit = 0; bit < 8; ++bit) expected[i] |= (i >> bit & 1) << (7 - bit);
  }
  EXPECT_EQ(ValueOf(reversed), expected);
}

TEST_P(TensorTest, CastsMatchTheReferenceWithAndWithoutStrides) {
  for (const CastCase& test : CastCases()) {
    const Dtype dtype = test.expected.dtype();
    const Tensor input = Must(runtime_->Upload(test.input, a_));
    EXPECT_TRUE(test.Matches(Must(Must(input.Cast(dtype, b_)).Value(a_))));
    const Tensor column = Must(Must(tensors().New(dtype, {input.shape()[0], 2}, a_)).Select(1, 1));
    ASSERT_OK(column.CopyFrom(input, b_));
    EXPECT_TRUE(test.Matches(Must(column.Value(a_))));
  }
}

TEST_P(TensorTest, MakeContiguousCopiesOnlyWhenNeededAndLeavesOthersAlone) {
  const Tensor whole = Upload({2, 4});
  Tensor row = Must(whole.Select(0, 1));
  Tensor column = Must(whole.Select(1, 1));
  ASSERT_OK(row.MakeContiguous(b_));
  ASSERT_OK(column.MakeContiguousUnless([](const Layout& l) { return l.rank() == 1; }, b_));
  EXPECT_TRUE(row.SharesStorageWith(whole) && column.SharesStorageWith(whole));

  ASSERT_OK(row.MakeContiguousUnless([](const Layout& l) { return l.offset() == 0; }, b_));
  ASSERT_OK(column.MakeContiguous(b_));
  EXPECT_TRUE(row.unique() && column.unique() && column.contiguous());
  EXPECT_EQ(ValueOf(row), (Ints{4, 5, 6, 7}));
  EXPECT_EQ(ValueOf(column), (Ints{1, 5}));
  Zero(Must(column.Write(a_)), 8_B);
  EXPECT_EQ(ValueOf(whole), Counting(8));
}

TEST_P(TensorTest, RebindTakesTheStorageAndDropsTheOldValue) {
  Tensor tensor = Upload({8});
  ASSERT_OK(tensor.StartFetch(b_));
  const Tensor other = Must(Upload({8, 2}).Select(1, 1));
  EXPECT_ERROR(tensor.Rebind(Upload({9})), kInvalidArgument, "I32 [8] to I32 [9]");
  ASSERT_OK(tensor.Rebind(other));
  EXPECT_EQ(Must(tensor.Read(a_)).data(), Must(other.Read(a_)).data());
  EXPECT_EQ(ValueOf(tensor), (Ints{1, 3, 5, 7, 9, 11, 13, 15}));
}

TEST_P(TensorTest, WrapsForeignMemoryWithItsKnownValue) {
  const Tensor owner = Upload({16});
  std::byte* const memory = Must(owner.Write(a_)).data();
  bool deleted = false;
  EXPECT_ERROR(tensors().Wrap(memory + 2, kI32, {2}, a_), kInvalidArgument, "aligned to 4");
  EXPECT_ERROR(tensors().Wrap(memory, kI32, {2}, a_, {.value = OnHost({1})}), kInvalidArgument,
               "dtype and shape");
  {
    const Tensor unknown = Must(tensors().Wrap(memory, kI32, {16}, a_));
    EXPECT_FALSE(unknown.fetch_started());
    EXPECT_EQ(ValueOf(unknown), Counting(16));
    const Tensor known =
        Must(tensors().Wrap(memory, kI32, {16}, a_,
                            {.value = OnHost(Counting(16)), .deleter = [&] { deleted = true; }}));
    EXPECT_TRUE(Must(known.TryValue()).has_value());
    EXPECT_EQ(ValueOf(known), Counting(16));
    Zero(Must(known.Write(a_)), 64_B);
    EXPECT_EQ(ValueOf(known), Ints(16));
    EXPECT_FALSE(deleted);
  }
  Finish();
  EXPECT_TRUE(deleted);
}

TEST_P(TensorTest, EmptyScalarAndUnsetTensors) {
  const Tensor empty = Upload({3, 0});
  EXPECT_TRUE(empty.is_set() && empty.empty());
  EXPECT_EQ(Must(empty.Write(a_)).data(), nullptr);
  EXPECT_EQ(Must(Must(Must(empty.Transpose(0, 1)).Cast(kI32, a_)).Value(a_)).shape(),
            (Shape{0, 3}));
  EXPECT_EQ(runtime_->pool().stats().live, 0_B);

  const Tensor scalar = Must(Upload({9}).Select(0, 8));
  EXPECT_EQ(Must(scalar.Value(a_)).shape(), Shape{});
  EXPECT_EQ(OnDevice(scalar), Ints{8});
  EXPECT_EQ(OnDevice(Upload({})), Ints{0});

  EXPECT_ERROR(Tensor().Read(a_), kFailedPrecondition, "unset");
  EXPECT_ERROR(Tensor().Value(a_), kFailedPrecondition, "unset");
  EXPECT_ERROR(scalar.CopyFrom(Tensor(), a_), kFailedPrecondition, "unset");
}

TEST_P(TensorTest, UploadReturnsAtOnceAndOutlivesItsHostData) {
  auto gate = Hold(a_);
  const Tensor tensor = Upload({5000});
  const Tensor other = Must(runtime_->Upload(OnHost(Ints(5000, -1)), a_));
  EXPECT_FALSE(runtime_->sync().IsComplete(tensor.ready()));
  gate = nullptr;
  EXPECT_EQ(ValueOf(tensor), Counting(5000));
  EXPECT_TRUE(runtime_->sync().IsComplete(tensor.ready()));
}

TEST_P(TensorTest, TransfersWorkWithNoRoomForPinnedMemory) {
  Open({.host_budget = 4_KiB});
  EXPECT_EQ(ValueOf(Upload({50'000})), Counting(50'000));
}

TEST_P(TensorTest, SmallTensorsKeepTheirValueUntilWritten) {
  auto gate = Hold(a_);
  const Tensor small = Upload({7});
  EXPECT_FALSE(Upload({8}).fetch_started());
  EXPECT_EQ(ValueOf(small), Counting(7));
  EXPECT_EQ(ValueOf(Must(small.Slice(0, 1, 7, 3))), (Ints{1, 4}));
  EXPECT_EQ(ValueOf(Must(small.Slice(0, 5, 7))), (Ints{5, 6}));
  gate = nullptr;
  EXPECT_TRUE(Must(small.Cast(kI32, a_)).fetch_started());
  ASSERT_OK(Must(small.Slice(0, 5, 7)).CopyFrom(Upload({2}), a_));
  EXPECT_FALSE(small.fetch_started());
  EXPECT_EQ(ValueOf(small), (Ints{0, 1, 2, 3, 4, 0, 1}));
}

TEST_P(TensorTest, ConstantsAreSharedBoundedAndNeverWritable) {
  Open({.tensors = {.cached_constants = 2}});
  const auto constant = [&](const Ints& values) {
    return Must(tensors().Constant(OnHost(values), a_));
  };
  const Tensor one = constant({1});
  const Tensor two = constant({2});
  EXPECT_TRUE(constant({1}).SharesStorageWith(one));
  EXPECT_EQ(OnDevice(constant({3})), Ints{3});
  EXPECT_TRUE(constant({1}).SharesStorageWith(one));
  EXPECT_FALSE(constant({2}).SharesStorageWith(two));
  EXPECT_FALSE(constant(Ints(8)).SharesStorageWith(constant(Ints(8))));
  EXPECT_FALSE(Must(runtime_->Upload(OnHost({1}), a_)).SharesStorageWith(one));
  EXPECT_EQ(Must(tensors().Constant(Must(HostTensor::Adopt(kF32, {1}, Ints{1})), a_)).dtype(),
            kF32);
  EXPECT_EQ(Must(tensors().Constant(Must(HostTensor::Adopt(kF32, {}, Ints{1})), a_)).shape(),
            Shape{});

  EXPECT_ERROR(Must(one.Reshape({})).Write(a_), kFailedPrecondition, "constant");
  EXPECT_ERROR(one.CopyFrom(two, a_), kFailedPrecondition, "constant");
  EXPECT_ERROR(one.blob(), kFailedPrecondition, "constant");
  EXPECT_TRUE(Must(one.Cast(kI32, a_)).writable());
}

TEST_P(TensorTest, EachDeviceHasItsOwnConstants) {
  if (runtime_->backend().device_count() < 2) GTEST_SKIP() << "there is one device";
  const Stream far = Must(runtime_->sync().NewStream("far", 1));
  const Tensor there = Must(Must(runtime_->tensors(1)).Constant(OnHost({1}), far));
  EXPECT_FALSE(there.SharesStorageWith(Must(tensors().Constant(OnHost({1}), a_))));
  EXPECT_EQ(OnDevice(there), Ints{1});
  EXPECT_ERROR(tensors().Constant(OnHost({1}), far), kInvalidArgument, "stream of device 1");
  EXPECT_EQ(ValueOf(Must(runtime_->Upload(OnHost(Counting(9)), far))), Counting(9));
}

TEST_P(TensorTest, AValueReadStraightAfterItsFetchIsNeverHalfCopied) {
  const Ints expected = Counting(100'000);
  Tensor tensor = Upload({100'000});
  EXPECT_FALSE(tensor.fetch_started());
  EXPECT_FALSE(Must(tensor.TryValue()).has_value());
  auto gate = Hold(b_);
  ASSERT_OK(tensor.StartFetch(b_));
  EXPECT_TRUE(tensor.fetch_started());
  if (gate != nullptr) {
    EXPECT_FALSE(Must(tensor.TryValue()).has_value());
  }
  std::thread reader([&] { EXPECT_TRUE(ValueOf(tensor) == expected); });
  gate = nullptr;
  std::optional<HostTensor> value;
  while (!value) value = Must(tensor.TryValue());
  EXPECT_TRUE(value->ToVector<int32_t>() == expected);
  reader.join();
  Finish();
  EXPECT_EQ(runtime_->arena().stats().live, 0_B);
}

TEST_P(TensorTest, AWriteMakesAFetchedValueStale) {
  Tensor tensor = Upload({8});
  ASSERT_OK(tensor.StartFetch(b_));
  const HostTensor before = Must(tensor.Value(b_));
  TensorWriteView view = Must(Must(tensor.Slice(0, 4, 8)).Write(a_));
  EXPECT_FALSE(tensor.fetch_started());
  // This fetch is queued before the view's work is.
  ASSERT_OK(tensor.StartFetch(a_));
  Zero(view, 16_B);
  view.Close();
  EXPECT_FALSE(Must(tensor.TryValue()).has_value());
  EXPECT_EQ(ValueOf(tensor), (Ints{0, 1, 2, 3, 0, 0, 0, 0}));
  EXPECT_EQ(before.ToVector<int32_t>(), Counting(8));
}

TEST_P(TensorTest, NoValueIsKeptOverABlobThatOthersCanWrite) {
  Tensor tensor = Upload({2});
  const Blob blob = Must(tensor.blob());
  ASSERT_OK(Fill(blob, std::byte{0}, a_));
  ASSERT_OK(tensor.StartFetch(b_));
  EXPECT_EQ(ValueOf(tensor), Ints(2, 0));
  ASSERT_OK(Fill(blob, std::byte{0xFF}, a_));
  EXPECT_EQ(ValueOf(tensor), Ints(2, -1));
  EXPECT_TRUE(Must(tensors().Over(blob, kU8, {8})).SharesStorageWith(tensor));
  EXPECT_ERROR(tensors().Over(blob, kU8, {9}), kOutOfRange, "only 8 bytes");
}

TEST_P(TensorTest, AProfilerHearsOfEachTransferTwice) {
  const auto events = std::make_shared<Strings>();
  Open({.tensors = {.on_transfer = [events](const TransferEvent& event) {
          events->push_back(absl::StrCat(
              event.id, event.phase == TransferEvent::Phase::kStart ? " start " : " end ",
              event.kind == TransferEvent::Kind::kUpload ? "upload " : "fetch ", event.label, " ",
              event.size.count(), " ", event.status.ToString()));
        }}});
  auto gate = Hold(a_);
  const Tensor tensor = Must(runtime_->Upload(OnHost(Counting(9)), a_, "w"));
  EXPECT_EQ(*events, Strings{"0 start upload w 36 OK"});
  gate = nullptr;
  Finish();
  ValueOf(Must(tensor.Slice(0, 1, 3)));
  Finish();
  EXPECT_EQ(*events, (Strings{"0 start upload w 36 OK", "0 end upload w 36 OK",
                              "1 start fetch w 8 OK", "1 end fetch w 8 OK"}));
}

TEST_P(TensorTest, RefusesShapesThatOverflowAndSlicesOutOfBounds) {
  EXPECT_ERROR(tensors().New(kF32, {kHuge / 2, 4}, a_), kInvalidArgument, "overflows");
  EXPECT_ERROR(tensors().New(kF32, {2, -1}, a_), kInvalidArgument, "negative");
  EXPECT_ERROR(Layout::Strided({3}, {kHuge / 2 + 1}), kInvalidArgument, "overflows");
  EXPECT_ERROR(Layout::Strided({3}, {-1}, 2), kInvalidArgument, "negative stride");
  EXPECT_ERROR(Layout::Strided({3}, {}), kInvalidArgument, "one stride");
  EXPECT_ERROR(Layout::Contiguous({1}, kHuge), kInvalidArgument, "overflows");

  const Tensor tensor = Upload({3, 4});
  EXPECT_ERROR(tensor.Slice(1, 2, 5), kOutOfRange, "[2, 5) is not within axis 1 of shape [3, 4]");
  EXPECT_ERROR(tensor.Slice(1, -1, 2), kOutOfRange, "not within");
  EXPECT_ERROR(tensor.Slice(1, 3, 2), kOutOfRange, "not within");
  EXPECT_ERROR(tensor.Slice(1, 0, 2, 0), kInvalidArgument, "step");
  EXPECT_ERROR(tensor.Select(0, 3), kOutOfRange, "index 3");
  EXPECT_ERROR(tensor.Transpose(0, 2), kOutOfRange, "no axis 2");
  EXPECT_ERROR(tensor.Reshape({5}), kInvalidArgument, "numbers of elements");
  EXPECT_ERROR(tensor.Reshape({kHuge, kHuge, 12}), kInvalidArgument, "overflows");
  EXPECT_ERROR(Must(tensor.Transpose(0, 1)).Reshape({12}), kFailedPrecondition, "contiguous");
  EXPECT_ERROR(tensor.WithLayout(Must(Layout::Contiguous({12}, 1))), kOutOfRange, "only 48 bytes");
  EXPECT_ERROR(tensor.WithLayout(Must(Layout::Strided({2}, {kHuge / 2}))), kOutOfRange, "48 bytes");
  EXPECT_EQ(ValueOf(Must(tensor.Slice(0, 2, 3, kHuge))), (Ints{8, 9, 10, 11}));
  EXPECT_TRUE(Must(tensor.Slice(0, 3, 3)).empty());
}

TEST_P(TensorTest, RefusesCopiesThatCannotBeRight) {
  const Tensor tensor = Upload({8});
  EXPECT_ERROR(tensor.CopyFrom(Upload({2, 4}), a_), kInvalidArgument, "[2, 4] to [8]");
  EXPECT_ERROR(tensor.Cast(kF32, a_), kInvalidArgument, "I32 to F32");
  EXPECT_ERROR(Must(tensor.Slice(0, 0, 8, 2)).CopyFrom(Must(tensor.Slice(0, 4, 8)), a_),
               kInvalidArgument, "source and the target");
  EXPECT_ERROR(Must(tensor.WithLayout(Must(Layout::Strided({8}, {0})))).CopyFrom(Upload({8}), a_),
               kInvalidArgument, "each other");
  ASSERT_OK(Must(tensor.Slice(0, 0, 4, 2)).CopyFrom(Must(tensor.Slice(0, 6, 8)), a_));
  EXPECT_EQ(ValueOf(tensor), (Ints{6, 1, 7, 3, 4, 5, 6, 7}));
}

}  // namespace
}  // namespace tidegate::test
