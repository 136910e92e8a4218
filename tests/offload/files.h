// Scratch folders and small checkpoints for tests.

#ifndef TIDEGATE_TESTS_OFFLOAD_FILES_H_
#define TIDEGATE_TESTS_OFFLOAD_FILES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tidegate::test {

// A new, empty folder, which is removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::string& path() const { return path_; }
  std::string PathOf(std::string_view name) const;
  // Creates any folders in `name`, and returns the file's path.
  std::string Write(std::string_view name, std::string_view bytes) const;
  std::string Read(std::string_view name) const;

 private:
  std::string path_;
};

struct TestTensor {
  // As it stands between the quotes in JSON.
  std::string name;
  std::string bytes;
  std::string dtype = "U8";
  // Empty means one dimension, of the size of `bytes`.
  std::string shape;
};

std::string RandomBytes(size_t size, uint32_t seed);

// A safetensors file with this header, whether or not that is valid.
std::string WithHeader(std::string_view header, std::string_view data = "");
// A valid one, with no metadata and no padding.
std::string Safetensors(const std::vector<TestTensor>& tensors);

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_FILES_H_
