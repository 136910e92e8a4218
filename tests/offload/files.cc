#include "tidegate/tests/offload/files.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace tidegate::test {

ScratchFolder::ScratchFolder() : path_(testing::TempDir() + "scratch-XXXXXX") {
  EXPECT_NE(mkdtemp(path_.data()), nullptr) << path_;
}

ScratchFolder::~ScratchFolder() { std::filesystem::remove_all(path_); }

std::string ScratchFolder::PathOf(std::string_view name) const {
  return absl::StrCat(path_, "/", name);
}

std::string ScratchFolder::Write(std::string_view name, std::string_view bytes) const {
  const std::filesystem::path path = PathOf(name);
  std::filesystem::create_directories(path.parent_path());
  EXPECT_TRUE(std::ofstream(path, std::ios::binary) << bytes << std::flush) << path;
  return path;
}

std::string ScratchFolder::Read(std::string_view name) const {
  std::ostringstream bytes;
  bytes << std::ifstream(PathOf(name), std::ios::binary).rdbuf();
  return bytes.str();
}

std::string RandomBytes(size_t size, uint32_t seed) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) {
    seed = seed * 1664525 + 1013904223;
    byte = static_cast<char>(seed >> 24U);
  }
  return bytes;
}

std::string WithHeader(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), 8), header, data);
}

std::string Safetensors(const std::vector<TestTensor>& tensors) {
  std::string entries;
  std::string data;
  for (const auto& [name, bytes, dtype, shape] : tensors) {
    absl::StrAppend(&entries, entries.empty() ? "\"" : ",\"", name, R"(":{"dtype":")", dtype,
                    R"(","shape":)", shape.empty() ? absl::StrCat("[", bytes.size(), "]") : shape,
                    R"(,"data_offsets":[)", data.size(), ",", data.size() + bytes.size(), "]}");
    data += bytes;
  }
  return WithHeader("{" + entries + "}", data);
}

}  // namespace tidegate::test
