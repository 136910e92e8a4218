#include "tidegate/bench/peers/work.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/bench/peers/must.h"

namespace tidegate::peers {
namespace {

using Kind = Step::Kind;
using tools::AllocationList;

std::mt19937_64 SameDiceEveryRun() {
  return std::mt19937_64(1);  // NOLINT(bugprone-random-generator-seed)
}

// From 256 bytes to 128 KiB, with each doubling as likely as the next.
size_t RandomSize(std::mt19937_64& dice) {
  const size_t least = size_t{256} << (dice() % 9);
  return least + dice() % least;
}

void AddThread(const AllocationList& trace, Work& work) {
  Steps& steps = work.passes.emplace_back();
  const size_t first_stream = std::exchange(work.shape.streams, work.shape.streams + trace.streams);
  const auto own = [&](uint16_t stream) { return static_cast<uint16_t>(first_stream + stream); };
  const auto share = [&](const Block& block, uint16_t user) {
    steps.push_back({block, Kind::kOrder, own(user)});
    steps.push_back({block, Kind::kShare, own(user)});
  };
  std::vector<Block> blocks(trace.blocks.size());
  // Slots are used again, so that the table of handles takes no more of the cache than it must.
  std::vector<uint32_t> spare;
  for (const AllocationList::Operation& operation : trace.operations) {
    if (operation.size == Bytes()) continue;
    Block& block = blocks[operation.block];
    const std::vector<uint16_t>& users = trace.blocks[operation.block].used_on;
    if (operation.kind == AllocationList::Operation::Kind::kAllocate) {
      if (spare.empty()) spare.push_back(work.shape.slots++);
      block = {operation.size.count(), spare.back(), own(operation.stream)};
      spare.pop_back();
      steps.push_back({block, Kind::kAllocate});
      for (const uint16_t user : users) share(block, user);
      continue;
    }
    // A stream that frees another's block has used it.
    if (own(operation.stream) != block.stream && std::ranges::count(users, operation.stream) == 0) {
      share(block, operation.stream);
      steps.push_back({block, Kind::kJoin, own(operation.stream)});
    }
    for (const uint16_t user : users) steps.push_back({block, Kind::kJoin, own(user)});
    steps.push_back({block, Kind::kFree});
    spare.push_back(block.slot);
  }
}

}  // namespace

size_t CountSteps(const Steps& steps, Kind kind) {
  return std::ranges::count(steps, kind, &Step::kind);
}

Work Replay(const AllocationList& trace, size_t threads) {
  Work work;
  while (work.passes.size() < threads) AddThread(trace, work);
  return work;
}

Work ReplayWithLaggingStream(AllocationList trace, uint64_t lag, size_t one_in) {
  std::mt19937_64 dice = SameDiceEveryRun();
  std::vector<AllocationList::Block*> blocks;
  for (const AllocationList::Operation& operation : trace.operations) {
    if (operation.kind == AllocationList::Operation::Kind::kAllocate && operation.size != Bytes())
      blocks.push_back(&trace.blocks[operation.block]);
  }
  std::ranges::shuffle(blocks, dice);
  blocks.resize((blocks.size() + one_in - 1) / one_in);
  for (AllocationList::Block* block : blocks) block->used_on.push_back(trace.streams);
  ++trace.streams;
  Work work = Replay(trace);
  work.shape.lag = lag;
  return work;
}

Work Growth(size_t size, size_t total) {
  Work work = {.shape = {.slots = total / size, .streams = 1, .repeats = false}};
  Steps& steps = work.passes.emplace_back();
  for (uint32_t slot = 0; slot < work.shape.slots; ++slot)
    steps.push_back({{size, slot}, Kind::kAllocate});
  return work;
}

Work OverLiveBlocks(Work work, size_t count, bool holes) {
  std::mt19937_64 dice = SameDiceEveryRun();
  Steps frees;
  for (size_t i = 0; i < (holes ? 2 * count : count); ++i) {
    const Block block = {256 * (1 + dice() % 16), static_cast<uint32_t>(work.shape.slots++)};
    work.before.push_back({block, Kind::kAllocate});
    if (holes && i % 2 == 1) frees.push_back({block, Kind::kFree});
  }
  work.before.insert(work.before.end(), frees.begin(), frees.end());
  return work;
}

Work RandomFrees(size_t live) {
  constexpr size_t kMeasured = 20'000;
  std::mt19937_64 dice = SameDiceEveryRun();
  Work work = {.shape = {.slots = live, .streams = 1, .repeats = false}};
  std::vector<Block> blocks;
  for (uint32_t slot = 0; slot < live; ++slot) {
    work.before.push_back({blocks.emplace_back(Block{RandomSize(dice), slot}), Kind::kAllocate});
  }
  const auto replace = [&](size_t count, Steps& steps) {
    for (size_t i = 0; i < count; ++i) {
      Block& block = blocks[dice() % live];
      steps.push_back({block, Kind::kFree});
      block.size = RandomSize(dice);
      steps.push_back({block, Kind::kAllocate});
    }
  };
  // The heap is first worn in, so that it has the holes of one that has long been in use.
  replace(std::max(live, kMeasured), work.before);
  replace(kMeasured, work.passes.emplace_back());
  return work;
}

AllocationList TraceThatNeedsUnmapping() {
  constexpr int kBlocks = 16;
  // No multiple of a granule, so that the holes' edges cannot be given back.
  constexpr size_t kSize = 130'000'000;
  std::string csv = "id,lower,upper,size\n";
  for (int i = 0; i < kBlocks; ++i) {
    absl::StrAppendFormat(&csv, "%d,0,%d,%d\n", i, i % 2 == 0 ? 1 : 3, kSize);
  }
  for (int i = 0; i < kBlocks / 4; ++i) {
    absl::StrAppendFormat(&csv, "%d,2,3,%d\n", kBlocks + i, 2 * kSize);
  }
  return Must(tools::ParseAllocations(std::move(csv)));
}

}  // namespace tidegate::peers
