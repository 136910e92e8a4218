// The library's exported symbols, struct layouts and constants, against the committed list.

#include <fstream>
#include <set>
#include <string>

#include "gtest/gtest.h"

namespace {

std::set<std::string> Lines(const char* path) {
  std::set<std::string> lines;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) lines.insert(line);
  return lines;
}

TEST(AbiTest, IsTheCommittedOne) {
  const std::set<std::string> committed = Lines("tests/embed/abi.txt");
  const std::set<std::string> built = Lines("tests/embed/built_abi.txt");
  ASSERT_TRUE(built.contains("symbol tg_version"));
  for (const std::string& line : committed) {
    EXPECT_TRUE(built.contains(line))
        << "Gone or changed: " << line
        << "\nOnly a struct's size may change, by growing at its end.";
  }
  for (const std::string& line : built) {
    EXPECT_TRUE(committed.contains(line))
        << "New: " << line
        << "\nIf that is meant, copy bazel-bin/tests/embed/built_abi.txt to abi.txt.";
    EXPECT_TRUE(!line.starts_with("symbol ") || line.starts_with("symbol tg_")) << line;
  }
}

}  // namespace
