// A random program, as plain data.
//
// Operands are taken modulo what exists, and whatever a step names is created on demand. So any
// subset of a program's steps is a program too, which is all that shrinking needs.

#ifndef TIDEGATE_TESTS_STRESS_RANDOM_PROGRAM_H_
#define TIDEGATE_TESTS_STRESS_RANDOM_PROGRAM_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/sim/options.h"

namespace tidegate::test {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
// Each kind of step, and how common it is. Interpreter has a method of each name.
#define TG_STEP_KINDS(X) \
  X(Write, 6)            \
  X(Read, 6)             \
  X(Copy, 4)             \
  X(TouchOnHost, 1)      \
  X(Borrow, 1)           \
  X(Drop, 6)             \
  X(OpenView, 2)         \
  X(UseView, 3)          \
  X(CloseView, 3)        \
  X(StartFileIo, 1)      \
  X(FinishFileIo, 1)     \
  X(RawAllocate, 4)      \
  X(RawWrite, 3)         \
  X(RawRead, 3)          \
  X(RawFree, 4)          \
  X(Capture, 1)          \
  X(Launch, 2)           \
  X(DropGraph, 2)        \
  X(Mark, 3)             \
  X(Wait, 3)             \
  X(Await, 1)            \
  X(Poll, 1)             \
  X(Retire, 1)           \
  X(Trim, 1)             \
  X(Pause, 1)            \
  X(SetLimit, 1)
// NOLINTEND(bugprone-macro-parentheses)

struct Step {
#define TG_ENUMERATOR(name, weight) k##name,
  enum class Kind : uint8_t { TG_STEP_KINDS(TG_ENUMERATOR) kCount };
#undef TG_ENUMERATOR

  Kind kind = Kind::kPoll;
  uint8_t stream = 0;
  // Which buffer, raw block or point; and a second one, or a view.
  uint8_t slot = 0;
  uint8_t other = 0;
  // Chooses between the ways to take the step.
  uint8_t variant = 0;
  // Of whatever the step has to create.
  uint16_t size = 1;
};

struct Program {
  static constexpr size_t kMostStreams = 8;
  static constexpr size_t kSlots = 5;

  SimOptions sim;
  // Shared by all devices' pools. Only a pool with no limit maps extents, so on devices that have
  // them the limit comes and goes with the SetLimit steps.
  Bytes budget;
  bool separates_small_blocks = false;
  bool expects_undeclared_uses = false;
  bool evicts = false;
  // Ends by dropping everything while work is in flight, instead of polling until all is released.
  bool ends_abruptly = false;
  std::vector<Step> steps;
};

// Each seed has its own mix of steps, so that what a usual mix hides comes up too.
Program Generate(uint64_t seed);
// Every kind of step at its usual rate, on two devices. REQUIRES: as many steps as kinds.
Program GenerateWithEverything(uint64_t seed, size_t steps, bool has_extents);

std::string ToString(const Program& program);

// Removes steps for as long as the program still fails. REQUIRES: it fails.
Program Shrink(Program program, absl::FunctionRef<bool(const Program&)> fails);

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_STRESS_RANDOM_PROGRAM_H_
