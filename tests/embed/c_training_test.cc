// The rule for weight decay and the throughput harness, through the C interface.

#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

#include "gtest/gtest.h"
#include "tests/embed/c_api_fixture.h"
#include "tidegate/tidegate.h"

namespace tidegate::test {
namespace {

constexpr std::array<int64_t, 2> kShape = {4, 4};
constexpr tg_parameter_info kMatrix = {sizeof(kMatrix), "h.0.weight", kShape.data(), 2};

TEST(CDecayTest, OnlyPlainMatricesDecay) {
  std::array<tg_parameter_info, 6> all{};
  all.fill(kMatrix);
  all[1].name = "relative_bias";
  all[2].dimensions = 1;
  all[3].owner = TG_OWNER_NORM;
  all[4].owner = TG_OWNER_EMBEDDING;
  all[5].no_weight_decay = 1;
  for (size_t i = 0; i < all.size(); ++i) {
    int32_t decays = -1;
    EXPECT_TG_OK(tg_parameter_decays(&all[i], &decays));
    EXPECT_EQ(decays, i == 0 ? 1 : 0) << i;
  }
}

TEST(CDecayTest, BadInputIsNamed) {
  int32_t decays = 0;
  tg_parameter_info info = kMatrix;
  EXPECT_TG_ERROR(tg_parameter_decays(nullptr, &decays), TG_INVALID_ARGUMENT, "is null");
  info.shape = nullptr;
  EXPECT_TG_ERROR(tg_parameter_decays(&info, &decays), TG_INVALID_ARGUMENT, "shape is null");
  info.owner = 3;
  EXPECT_TG_ERROR(tg_parameter_decays(&info, &decays), TG_INVALID_ARGUMENT, "owner is 3");
}

class CThroughputTest : public testing::Test {
 protected:
  static constexpr std::array<const char*, 2> kVariants = {"eager", "other"};
  static constexpr int32_t kBatchSize = 3;
  static constexpr tg_batch_summary kBatch = {3, 5, 12, 77};
  static constexpr tg_counter kCounter = {"loss", 1.5};

  ~CThroughputTest() override { std::filesystem::remove_all(output_); }

  static void Note(const tg_trial* trial, const char* what) {
    static_cast<std::string*>(trial->user)->append(what);
  }
  static tg_status Step(tg_trial* trial) {
    Note(trial, ".");
    trial->batches = &kBatch;
    trial->counters = &kCounter;
    trial->batch_count = trial->counter_count = 1;
    return TG_OK;
  }
  bool Reports(const char* text) const {
    std::ifstream file(output_ + "/report.json");
    return std::string(std::istreambuf_iterator<char>(file), {}).find(text) != std::string::npos;
  }

  const std::string output_ = testing::TempDir() + "/c_throughput";
  std::string calls_;
  tg_throughput_options options_ = {.struct_size = sizeof(options_),
                                    .output = output_.c_str(),
                                    .variants = kVariants.data(),
                                    .variant_count = kVariants.size(),
                                    .batch_sizes = &kBatchSize,
                                    .batch_size_count = 1,
                                    .warmup = 1,
                                    .steps = 2,
                                    .start = [](tg_trial* trial) -> tg_status {
                                      Note(trial, trial->variant);
                                      return TG_OK;
                                    },
                                    .step = Step,
                                    .stop =
                                        [](tg_trial* trial) {
                                          Note(trial, ";");
                                          trial->peak_reserved = 4096;
                                        },
                                    .user = &calls_};
};

TEST_F(CThroughputTest, RunsEachVariantInTurn) {
  EXPECT_TG_OK(tg_measure_throughput(&options_));
  EXPECT_EQ(calls_, "eager...;other...;");
  for (const char* const text : {R"("3x5": 2)", R"("loss": 1.5)", R"("checksum": 77)",
                                 R"("peak_reserved_bytes": 4096)", "speedup_over_eager"}) {
    EXPECT_TRUE(Reports(text)) << text;
  }
}

TEST_F(CThroughputTest, OutOfMemoryIsAResultAndAFailedStartIsStopped) {
  options_.start = [](tg_trial* trial) -> tg_status {
    trial->error = "no room";
    return trial->variant == kVariants[0] ? TG_OUT_OF_MEMORY : TG_OK;
  };
  EXPECT_TG_OK(tg_measure_throughput(&options_));
  EXPECT_EQ(calls_, ";...;");
  EXPECT_TRUE(Reports("out_of_memory") && Reports("no room"));
}

TEST_F(CThroughputTest, AnExceptionFailsTheRunAndTheReport) {
  options_.step = [](tg_trial*) -> tg_status { throw std::runtime_error("thrown"); };
  EXPECT_TG_ERROR(tg_measure_throughput(&options_), TG_INTERNAL, "thrown");
  EXPECT_EQ(calls_, "eager;");
  EXPECT_TRUE(Reports(R"("status": "failed")"));
}

TEST_F(CThroughputTest, BadOptionsWriteNothing) {
  EXPECT_TG_ERROR(tg_measure_throughput(nullptr), TG_INVALID_ARGUMENT, "is null");
  options_.steps = 0;
  EXPECT_TG_ERROR(tg_measure_throughput(&options_), TG_INVALID_ARGUMENT, "steps is 0");
  options_.variants = nullptr;
  EXPECT_TG_ERROR(tg_measure_throughput(&options_), TG_INVALID_ARGUMENT, "variants is null");
  options_.step = nullptr;
  EXPECT_TG_ERROR(tg_measure_throughput(&options_), TG_INVALID_ARGUMENT, "`step` is null");
  EXPECT_FALSE(std::filesystem::exists(output_));
}

}  // namespace
}  // namespace tidegate::test
