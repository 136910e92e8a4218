// Every parser that the project wrote, with what must hold of its answer to any input.
//
// The property tests and the fuzzer both go through this list. A new parser needs one entry.

#ifndef TIDEGATE_TESTS_STRESS_FUZZ_PARSERS_H_
#define TIDEGATE_TESTS_STRESS_FUZZ_PARSERS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"

namespace tidegate::test {

struct Parser {
  std::string_view name;
  // Returns the parser's own verdict. If what it accepted breaks a promise, ends the program.
  absl::Status (*parse)(std::string_view input);
  // Valid inputs to start from.
  std::vector<std::string> seeds;

  // Whether the input is accepted. A refusal with no message or the wrong code ends the program.
  bool Accepts(std::string_view input) const;
};

std::span<const Parser> Parsers();

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_STRESS_FUZZ_PARSERS_H_
