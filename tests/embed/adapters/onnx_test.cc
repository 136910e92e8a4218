// The adapter inside the real ONNX Runtime, on a model that is written here.

#include <onnxruntime_cxx_api.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/adapters/onnxruntime.h"

namespace tidegate::test {
namespace {

// Protocol buffer fields. Numbers and lengths are below 128, and so take one byte.
std::string Field(int number, int value) {
  return {static_cast<char>(number << 3), static_cast<char>(value)};
}
std::string Field(int number, const std::string& bytes) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(bytes.size())} + bytes;
}

// z = (x * x) + x, on floats of any shape. The field numbers are those of onnx.proto.
std::string Model() {
  const auto node = [](const char* op, const char* a, const char* b, const char* result) {
    return Field(1, Field(1, a) + Field(1, b) + Field(2, result) + Field(4, op));
  };
  const std::string floats = Field(2, Field(1, Field(1, 1)));
  const std::string graph = node("Mul", "x", "x", "y") + node("Add", "y", "x", "z") +
                            Field(2, "test") + Field(11, Field(1, "x") + floats) +
                            Field(12, Field(1, "z") + floats);
  return Field(1, 8) + Field(7, graph) + Field(8, Field(2, 17));
}

using OpenRuntime = std::unique_ptr<tg_runtime, decltype(&tg_runtime_close)>;

OpenRuntime Open(const char* device) {
  const tg_runtime_options options = {
      .struct_size = sizeof(options), .device = device, .budget = 4 << 20};
  tg_runtime* runtime = nullptr;
  EXPECT_EQ(tg_runtime_open(&options, &runtime), TG_OK) << tg_last_error();
  return {runtime, tg_runtime_close};
}

class OnnxTest : public testing::Test {
 protected:
  OnnxTest() {
    env_.RegisterAllocator(&allocator_);
    Ort::SessionOptions options;
    options.AddConfigEntry("session.use_env_allocators", "1");
    const std::string model = Model();
    session_ = Ort::Session(env_, model.data(), model.size(), options);
  }

  Ort::Value Evaluate(int64_t count) {
    std::vector<float> threes(count, 3);
    const Ort::Value x = Ort::Value::CreateTensor(allocator_.Info(&allocator_), threes.data(),
                                                  threes.size(), &count, 1);
    const char* const input = "x";
    const char* const output = "z";
    return std::move(session_.Run(Ort::RunOptions(), &input, &x, 1, &output, 1)[0]);
  }

  uint64_t Live() {
    tg_memory_stats stats = {sizeof(stats)};
    EXPECT_EQ(tg_pool_stats(runtime_.get(), -1, &stats), TG_OK);
    return stats.live;
  }

  const OpenRuntime runtime_ = Open("host");
  OnnxAllocator allocator_{runtime_.get(), Ort::GetApi()};
  Ort::Env env_{ORT_LOGGING_LEVEL_FATAL};
  Ort::Session session_{nullptr};
};

TEST_F(OnnxTest, ASessionComputesInThePoolAndGivesItAllBack) {
  {
    const Ort::Value z = Evaluate(1024);
    EXPECT_EQ(z.GetTensorData<float>()[1023], 12);
    EXPECT_EQ(Live(), 1024 * sizeof(float));
  }
  EXPECT_EQ(Live(), 0);
}

TEST_F(OnnxTest, AFullBudgetFailsTheRunButNotTheSession) {
  try {
    Evaluate(2 << 20);
    ADD_FAILURE() << "8 MiB fitted a budget of 4 MiB";
  } catch (const Ort::Exception& error) {
    EXPECT_NE(std::string(error.what()).find("budget"), std::string::npos) << error.what();
  }
  EXPECT_EQ(Live(), 0);
  EXPECT_EQ(Evaluate(1).GetTensorData<float>()[0], 12);
}

TEST_F(OnnxTest, RefusesANullRuntimeAndOneWhoseMemoryTheProcessorCannotReach) {
  EXPECT_THROW(OnnxAllocator(nullptr, Ort::GetApi()), std::runtime_error);
  const OpenRuntime cuda = Open("cuda:0");
  EXPECT_THROW(OnnxAllocator(cuda.get(), Ort::GetApi()), std::runtime_error);
}

}  // namespace
}  // namespace tidegate::test
