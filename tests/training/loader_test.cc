#include "tidegate/training/loader.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate {
namespace {

using test::Must;
using Row = std::vector<int32_t>;
using Rows = std::vector<Row>;

// Each row's window of the file. Also checks the shift, the padding and the count.
Rows RowsOf(const LoadedBatch& batch) {
  const TokenBatch& tokens = batch.tokens;
  Rows rows;
  int64_t real = 0;
  size_t longest = 0;
  for (ptrdiff_t r = 0; r < tokens.rows; ++r) {
    const int32_t* inputs = tokens.inputs + (r * tokens.length);
    const int32_t* labels = tokens.labels + (r * tokens.length);
    Row& row = rows.emplace_back(1, inputs[0]);
    int i = 0;
    for (; i < tokens.length && labels[i] != -1; ++i, ++real) {
      EXPECT_EQ(inputs[i], row.back());
      row.push_back(labels[i]);
    }
    for (; i < tokens.length; ++i) EXPECT_TRUE(inputs[i] == 0 && labels[i] == -1);
    longest = std::max(longest, row.size() - 1);
  }
  EXPECT_EQ(batch.real_tokens, real);
  EXPECT_EQ(tokens.length, longest);
  return rows;
}

Rows Take(Loader& loader, int64_t batches) {
  Rows all;
  while (batches-- > 0) std::ranges::copy(RowsOf(Must(loader.Next())), std::back_inserter(all));
  return all;
}

Rows Sorted(Rows rows) {
  std::ranges::sort(rows);
  return rows;
}

class LoaderTest : public testing::Test {
 protected:
  template <typename Tokens>
  void Write(const Tokens& tokens) {
    std::ofstream(options_.path, std::ios::binary)
        .write(reinterpret_cast<const char*>(tokens.data()), tokens.size() * sizeof(tokens[0]));
  }

  // 1, 2, 3 and so on.
  void WriteCounting(size_t count) {
    std::vector<uint16_t> tokens(count);
    std::iota(tokens.begin(), tokens.end(), 1);
    Write(tokens);
  }

  // Each is one window of 1 to 8 inputs, which are its own number, and ends with token 0.
  Rows WriteDocuments(int count) {
    options_.order = DataOrder::kBucketed;
    options_.end_token = 0;
    options_.sequence_length = 8;
    Rows documents;
    std::vector<uint16_t> tokens;
    for (int n = 1; n <= count; ++n) {
      Row& document = documents.emplace_back(1 + (n * 5 % 8), n);
      document.push_back(0);
      tokens.insert(tokens.end(), document.begin(), document.end());
    }
    Write(tokens);
    return documents;
  }

  absl::StatusOr<std::unique_ptr<Loader>> Open() {
    return Loader::Open(runtime_->arena(), options_);
  }

  Rows FirstEpoch() {
    const auto loader = Must(Open());
    return Take(*loader, loader->batches_per_epoch());
  }

  std::unique_ptr<Runtime> runtime_ = Must(Runtime::Open("host", {.check = true}));
  LoaderOptions options_ = {.path = testing::TempDir() + "/tokens.bin",
                            .sequence_length = 3,
                            .vocab_size = 60000,
                            .batch_size = 2};
};

TEST_F(LoaderTest, SequentialRowsOverlapByOneAndTheLastBatchIsShort) {
  WriteCounting(12);
  const auto loader = Must(Open());
  EXPECT_EQ(loader->batches_per_epoch(), 2);
  EXPECT_EQ(Take(*loader, 1), (Rows{{1, 2, 3, 4}, {4, 5, 6, 7}}));
  EXPECT_EQ(Take(*loader, 1), (Rows{{7, 8, 9, 10}}));
  const LoadedBatch again = Must(loader->Next());
  EXPECT_EQ(again.epoch, 1);
  EXPECT_EQ(RowsOf(again)[0], (Row{1, 2, 3, 4}));
  EXPECT_EQ(loader->position(), 3);
}

TEST_F(LoaderTest, DocumentsEndAtTheEndTokenAndLongOnesAreCut) {
  options_.format = DataFormat::kUint32;
  options_.order = DataOrder::kBucketed;
  options_.vocab_size = 70001;
  options_.end_token = 9;
  Write(std::vector<uint32_t>{70000, 9, 9, 1, 2, 3, 4, 5, 9, 1, 2, 3, 9, 7, 8});
  EXPECT_EQ(Sorted(FirstEpoch()),
            (Rows{{1, 2, 3, 4}, {1, 2, 3, 9}, {4, 5, 9}, {7, 8}, {70000, 9}}));
}

TEST_F(LoaderTest, TextDocumentsEndAtABlankLine) {
  options_.format = DataFormat::kText;
  options_.order = DataOrder::kBucketed;
  options_.sequence_length = 20;
  Write(std::string("a\nb\n\nc\r\n\r\nd\n \t\n\n\n\xff."));
  std::set<std::string> documents;
  for (const Row& row : FirstEpoch()) documents.emplace(row.begin(), row.end());
  EXPECT_EQ(documents, (std::set<std::string>{"a\nb\n\n", "c\r\n\r\n", "d\n \t\n", "\n\n\xff."}));
}

TEST_F(LoaderTest, DocumentsAreFoundAcrossTheReadsOfALargeFile) {
  std::vector<uint16_t> tokens(600'000, 1);
  for (size_t end = 999; end < tokens.size(); end += 1000) tokens[end] = 0;
  Write(tokens);
  options_.order = DataOrder::kBucketed;
  options_.end_token = 0;
  options_.sequence_length = 999;
  EXPECT_EQ(Must(Open())->batches_per_epoch(), 300);
  tokens[555'555] = 60000;
  Write(tokens);
  EXPECT_ERROR(Open(), kInvalidArgument, "token 60000 at offset 555555 (byte 1111110) is beyond");
}

TEST_F(LoaderTest, EachEpochHasEveryWindowOnce) {
  options_.batch_size = 3;
  options_.bucket_multiplier = 4;
  for (const int count : {3, 4, 12, 13, 256, 257, 1025}) {
    const Rows documents = WriteDocuments(count);
    const auto loader = Must(Open());
    ASSERT_EQ(loader->batches_per_epoch(), (count + 2) / 3);
    EXPECT_EQ(Sorted(Take(*loader, loader->batches_per_epoch())), documents);
    EXPECT_EQ(Sorted(Take(*loader, loader->batches_per_epoch())), documents);
  }
}

TEST_F(LoaderTest, SeedAndEpochDecideTheOrder) {
  WriteDocuments(100);
  options_.prefix_crop_probability = 0.5;
  const auto loader = Must(Open());
  const Rows first = Take(*loader, 50);
  const Rows second = Take(*loader, 50);
  EXPECT_NE(first, second);
  EXPECT_EQ(FirstEpoch(), first);
  options_.data_epoch_offset = 1;
  EXPECT_EQ(FirstEpoch(), second);
  EXPECT_EQ(Must(Must(Open())->Next()).epoch, 1);
  options_.data_epoch_offset = 0;
  options_.seed = 1;
  EXPECT_NE(FirstEpoch(), first);
  EXPECT_NE(FirstEpoch(), second);
}

// A run that is resumed by a later version must get the batches that it would have had.
TEST_F(LoaderTest, TheOrderNeverChanges) {
  WriteDocuments(6);
  options_.bucket_multiplier = 1;
  options_.prefix_crop_probability = 0.5;
  EXPECT_EQ(FirstEpoch(), (Rows{{5, 5, 0},
                                {2, 2, 2, 0},
                                {3, 3, 3, 0},
                                {6, 6, 6, 6, 6, 6, 6, 0},
                                {4, 4, 0},
                                {1, 1, 1, 1, 1, 1, 0}}));
}

TEST_F(LoaderTest, BucketsAreSortedWithinButNotAcross) {
  WriteDocuments(400);
  options_.bucket_multiplier = 20;
  const Rows rows = FirstEpoch();
  for (size_t i = 1; i < rows.size(); ++i) {
    EXPECT_EQ(rows[i].size() < rows[i - 1].size(), i % 40 == 0) << i;
  }
  // The first bucket draws on the whole file.
  EXPECT_NEAR(std::count_if(rows.begin(), rows.begin() + 40, [](auto& r) { return r[0] > 200; }),
              20, 10);
}

TEST_F(LoaderTest, CroppingTakesAPrefixAndKeepsTheMinimum) {
  WriteCounting(8001);
  options_.sequence_length = 8;
  options_.prefix_crop_min_remaining_tokens = 3;
  options_.prefix_crop_probability = 0.25;
  std::multiset<size_t> inputs;
  int last = 1;
  for (const Row& row : FirstEpoch()) {
    EXPECT_EQ(row.back(), last += 8);
    inputs.insert(row.size() - 1);
  }
  EXPECT_NEAR(inputs.count(8), 750, 50);
  for (size_t kept = 3; kept < 8; ++kept) EXPECT_NEAR(inputs.count(kept), 50, 25);
  EXPECT_EQ(*inputs.begin(), 3);

  options_.prefix_crop_probability = 1;
  options_.prefix_crop_min_remaining_tokens = 7;
  for (const Row& row : FirstEpoch()) EXPECT_EQ(row.size(), 8);
  options_.prefix_crop_min_remaining_tokens = 20;
  for (const Row& row : FirstEpoch()) EXPECT_EQ(row.size(), 9);
}

TEST_F(LoaderTest, WorkersAndSeeksNeverChangeTheBatches) {
  WriteDocuments(45);
  options_.bucket_multiplier = 4;
  options_.prefix_crop_probability = 0.5;
  options_.num_workers = 0;
  const auto alone = Must(Open());
  std::vector<Rows> batches(60);
  for (Rows& batch : batches) batch = Take(*alone, 1);
  for (const int workers : {0, 1, 5}) {
    options_.num_workers = workers;
    const auto loader = Must(Open());
    for (const int from : {0, 22, 47, 5}) {
      ASSERT_OK(loader->Seek(from));
      for (int i = from; i < 60; ++i) EXPECT_EQ(Take(*loader, 1), batches[i]);
    }
    EXPECT_ERROR(loader->Seek(-1), kInvalidArgument, "position is -1");
  }
}

TEST_F(LoaderTest, BatchesAheadAreInTheArenaAndOneOutlivesItsLoader) {
  WriteCounting(1000);
  auto loader = Must(Open());
  const LoadedBatch batch = Must(loader->Next());
  EXPECT_EQ(runtime_->arena().stats().live, batch.buffer.size() * (1 + options_.batches_ahead));
  EXPECT_NE(Must(loader->Next()).checksum, batch.checksum);
  loader.reset();
  EXPECT_EQ(runtime_->arena().stats().live, batch.buffer.size());
  EXPECT_EQ(RowsOf(batch), (Rows{{1, 2, 3, 4}, {4, 5, 6, 7}}));
}

TEST_F(LoaderTest, ADroppedBatchIsNotRefilledWhileAStreamReadsIt) {
  WriteCounting(1000);
  const auto loader = Must(Open());
  const Stream stream = Must(runtime_->NewStream("copy"));
  test::Gate gate(runtime_->backend(), stream.handle());
  int32_t seen = 0;
  {
    const LoadedBatch batch = Must(loader->Next());
    const ReadView view = Must(batch.buffer.Read(stream));
    ASSERT_OK(runtime_->backend().RunOnHost(
        stream.handle(), [&seen, inputs = batch.tokens.inputs] { seen = inputs[0]; }));
  }
  Take(*loader, 50);
  gate.Open();
  ASSERT_OK(runtime_->sync().HostWait(stream));
  EXPECT_EQ(seen, 1);
}

TEST_F(LoaderTest, ATightHostBudgetOnlyShortensTheLookAhead) {
  WriteCounting(50'000);
  options_.sequence_length = 4096;
  const Rows expected = FirstEpoch();
  runtime_ = Must(Runtime::Open("host", {.host_budget = 192_KiB}));
  EXPECT_EQ(FirstEpoch(), expected);
}

TEST_F(LoaderTest, TheFingerprintFollowsTheBytes) {
  const auto fingerprint = [&](const std::vector<uint16_t>& tokens) {
    options_.path += "x";
    Write(tokens);
    return Must(Open())->fingerprint();
  };
  const uint64_t first = fingerprint({1, 2, 3, 4, 5, 6, 7});
  EXPECT_EQ(fingerprint({1, 2, 3, 4, 5, 6, 7}), first);
  EXPECT_NE(fingerprint({1, 2, 3, 5, 4, 6, 7}), first);
  EXPECT_NE(fingerprint({1, 2, 3, 4, 5, 6, 7, 0}), first);
}

TEST_F(LoaderTest, AFileCutShortWhileInUseIsAnError) {
  WriteCounting(50'000);
  const auto loader = Must(Open());
  std::filesystem::resize_file(options_.path, 2);
  ASSERT_OK(loader->Seek(5000));
  EXPECT_ERROR(loader->Next(), kInvalidArgument, "changed while in use");
  EXPECT_EQ(loader->position(), 5000);
}

TEST_F(LoaderTest, TheChildOfAForkGetsAnErrorAndTheParentGoesOn) {
  WriteCounting(100);
  auto loader = Must(Open());
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(loader->Next().status());
    loader.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_OK(loader->Next());
}

TEST_F(LoaderTest, BadDataIsNamed) {
  WriteCounting(0);
  EXPECT_ERROR(Open(), kInvalidArgument, "tokens.bin: the file has no tokens");
  for (const size_t count : {1, 2, 6}) {
    WriteCounting(count);
    EXPECT_ERROR(Open(), kInvalidArgument, "too short for one batch");
  }
  WriteCounting(7);
  EXPECT_OK(Open());
  options_.format = DataFormat::kUint32;
  EXPECT_ERROR(Open(), kInvalidArgument, "14 bytes are not a whole number of 4-byte tokens");
  Write(std::vector<uint32_t>{1, 0xffffffff});
  EXPECT_ERROR(Open(), kInvalidArgument, "token 4294967295 at offset 1 ");
  options_.order = DataOrder::kBucketed;
  options_.end_token = 0;
  Write(std::vector<uint32_t>(100, 0));
  EXPECT_ERROR(Open(), kInvalidArgument, "100 tokens make 0 of the 2 rows");
  options_.path = testing::TempDir();
  EXPECT_ERROR(Open(), kInvalidArgument, "a folder");
  options_.path += "/missing";
  EXPECT_ERROR(Open(), kNotFound, "missing");
}

TEST_F(LoaderTest, BadOptionsAreNamed) {
  WriteCounting(100);
  const auto with = [&](auto member, auto value) {
    LoaderOptions options = options_;
    options.*member = value;
    return Loader::Open(runtime_->arena(), options);
  };
  using O = LoaderOptions;
  EXPECT_ERROR(with(&O::sequence_length, 0), kInvalidArgument, "sequence_length is 0");
  EXPECT_ERROR(with(&O::batch_size, 0), kInvalidArgument, "batch_size is 0");
  EXPECT_ERROR(with(&O::vocab_size, 0), kInvalidArgument, "vocab_size is 0");
  EXPECT_ERROR(with(&O::end_token, 60000), kInvalidArgument, "end_token is 60000");
  EXPECT_ERROR(with(&O::bucket_multiplier, 0), kInvalidArgument, "bucket_multiplier is 0");
  EXPECT_ERROR(with(&O::data_epoch_offset, -1), kInvalidArgument, "data_epoch_offset is -1");
  EXPECT_ERROR(with(&O::prefix_crop_probability, NAN), kInvalidArgument, "probability is nan");
  EXPECT_ERROR(with(&O::prefix_crop_min_remaining_tokens, 0), kInvalidArgument, "tokens is 0");
  EXPECT_ERROR(with(&O::num_workers, -1), kInvalidArgument, "num_workers is -1");
}

}  // namespace
}  // namespace tidegate
