#include "tidegate/tests/stress/random/program.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/device/sim/internal/split_mix.h"

namespace tidegate::test {
namespace {

using internal::SplitMix64;

struct KindInfo {
  const char* name;
  uint32_t weight;
};
#define TG_INFO(name, weight) KindInfo{#name, weight},
constexpr std::array kKinds = {TG_STEP_KINDS(TG_INFO)};
#undef TG_INFO

Program ChooseMachine(SplitMix64& dice, bool has_extents) {
  Program program;
  SimOptions& sim = program.sim;
  sim.seed = dice.Next();
  sim.devices = dice.OneIn(4) ? 2 : 1;
  sim.granule = Bytes(256 << dice.Below(3));
  sim.can_map = !dice.OneIn(3);
  sim.host_accessible = dice.OneIn(4);
  program.budget = sim.granule * (2 + dice.Below(10));
  // Wrapped memory is outside the budget, so at times the device runs out first.
  sim.memory = program.budget + sim.granule * dice.Below(8);
  program.evicts = dice.OneIn(2);
  program.ends_abruptly = dice.OneIn(3);
  program.separates_small_blocks = dice.OneIn(2);
  program.expects_undeclared_uses = dice.OneIn(3);
  if (has_extents) {
    sim.can_map = sim.has_extents = true;
    // An extent takes a block of several granules, and a device of 128 or more. Small granules keep
    // both cheap.
    sim.granule = 256_B;
    program.budget = sim.granule * (8 + dice.Below(8));
    sim.memory = sim.granule * (128 + 64 * dice.Below(2));
  }
  return program;
}

void AddSteps(Program& program, SplitMix64& dice, size_t count, bool skewed) {
  std::vector<Step::Kind> mix;
  for (size_t kind = 0; kind < kKinds.size(); ++kind) {
    const uint32_t weight = kKinds[kind].weight * (skewed ? dice.Below(4) : 1);
    mix.insert(mix.end(), weight, static_cast<Step::Kind>(kind));
  }
  mix.push_back(Step::Kind::kWrite);  // So that it is never empty.
  const uint32_t streams = skewed ? 1 + dice.Below(Program::kMostStreams) : Program::kMostStreams;
  const uint32_t slots = skewed ? 2 + dice.Below(Program::kSlots - 1) : Program::kSlots;
  const auto byte_below = [&](uint32_t bound) { return static_cast<uint8_t>(dice.Below(bound)); };
  program.steps.resize(count);
  for (Step& step : program.steps) {
    const uint32_t largest = program.budget.count() >> (1 + dice.Below(3));
    step = {mix[dice.Below(mix.size())],
            byte_below(streams),
            byte_below(slots),
            byte_below(slots),
            byte_below(240),
            static_cast<uint16_t>(1 + dice.Below(largest))};
  }
}

}  // namespace

Program Generate(uint64_t seed) {
  SplitMix64 dice(seed);
  Program program = ChooseMachine(dice, /*has_extents=*/dice.OneIn(3));
  // With no limit fewer steps are refused, so a shorter program does as much work.
  AddSteps(program, dice, 10 + dice.Below(program.sim.has_extents ? 40 : 70), /*skewed=*/true);
  return program;
}

Program GenerateWithEverything(uint64_t seed, size_t steps, bool has_extents) {
  SplitMix64 dice(seed);
  Program program = ChooseMachine(dice, has_extents);
  program.sim.devices = 2;
  program.sim.host_accessible = false;  // Or the arena would not pin.
  program.evicts = true;
  AddSteps(program, dice, steps, /*skewed=*/false);
  for (size_t kind = 0; kind < kKinds.size(); ++kind) {
    program.steps[kind * steps / kKinds.size()].kind = static_cast<Step::Kind>(kind);
  }
  return program;
}

std::string ToString(const Program& program) {
  const SimOptions& sim = program.sim;
  std::string text = absl::StrFormat(
      "  devices=%d granule=%d memory=%d can_map=%v host_accessible=%v budget=%d evicts=%v "
      "ends_abruptly=%v separates_small_blocks=%v expects_undeclared_uses=%v has_extents=%v\n",
      sim.devices, sim.granule.count(), sim.memory.count(), sim.can_map, sim.host_accessible,
      program.budget.count(), program.evicts, program.ends_abruptly, program.separates_small_blocks,
      program.expects_undeclared_uses, sim.has_extents);
  for (size_t i = 0; i < program.steps.size(); ++i) {
    const Step& step = program.steps[i];
    absl::StrAppendFormat(&text, "  %3d %-12s stream=%d slot=%d other=%d variant=%d size=%d\n", i,
                          kKinds[static_cast<size_t>(step.kind)].name, step.stream, step.slot,
                          step.other, step.variant, step.size);
  }
  return text;
}

Program Shrink(Program program, absl::FunctionRef<bool(const Program&)> fails) {
  for (size_t before = 0; before != program.steps.size();) {
    before = program.steps.size();
    for (size_t length = before; length > 0; length /= 2) {
      for (size_t start = 0; start + length <= program.steps.size();) {
        Program shorter = program;
        shorter.steps.erase(shorter.steps.begin() + start, shorter.steps.begin() + start + length);
        if (fails(shorter)) {
          program = std::move(shorter);
        } else {
          start += length;
        }
      }
    }
  }
  return program;
}

}  // namespace tidegate::test
