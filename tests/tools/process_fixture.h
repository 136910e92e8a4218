// A fixture for tests that run an executable as a user or a script would.

#ifndef TIDEGATE_TESTS_TOOLS_PROCESS_FIXTURE_H_
#define TIDEGATE_TESTS_TOOLS_PROCESS_FIXTURE_H_

#include <sys/types.h>

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/offload/files.h"

namespace tidegate::test {

using Words = std::vector<std::string>;

class ProcessFixture : public testing::Test {
 protected:
  // Output goes to the folder's files "out" and "err", unless a descriptor is given for it.
  pid_t Spawn(Words words, int output = -1, int errors = -1);

  // Fills `out` and `err`, and returns the exit status, or minus the signal.
  int Finish(pid_t child);

  ScratchFolder folder;
  std::string out;
  std::string err;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TOOLS_PROCESS_FIXTURE_H_
