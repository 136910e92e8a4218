// The pieces of a GGUF file, for tests that put together valid and invalid ones.

#ifndef TIDEGATE_TESTS_OFFLOAD_GGUF_BYTES_H_
#define TIDEGATE_TESTS_OFFLOAD_GGUF_BYTES_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace tidegate::test::gguf_bytes {

// Types of metadata.
inline constexpr uint32_t kUint16 = 2;
inline constexpr uint32_t kUint32 = 4;
inline constexpr uint32_t kInt32 = 5;
inline constexpr uint32_t kString = 8;
inline constexpr uint32_t kArray = 9;
// Types of tensors. Q4_0 has 32 elements in 18 bytes.
inline constexpr uint32_t kF32Type = 0;
inline constexpr uint32_t kQ4Type = 2;

inline std::string Number(uint64_t value, size_t size = 8) {
  return {reinterpret_cast<const char*>(&value), size};
}

inline std::string Text(const std::string& text) { return Number(text.size()) + text; }

inline std::string Array(uint32_t type, uint64_t count, const std::string& values) {
  return Number(type, 4) + Number(count) + values;
}

inline std::string Entry(const std::string& key, uint32_t type, const std::string& value) {
  return Text(key) + Number(type, 4) + value;
}

// The metadata of a part, which counts from 0.
inline std::vector<std::string> Split(uint64_t part, uint64_t parts, uint64_t tensors) {
  return {Entry("split.no", kUint16, Number(part, 2)),
          Entry("split.count", kUint16, Number(parts, 2)),
          Entry("split.tensors.count", kInt32, Number(tensors, 4))};
}

// `extents` are in the file's order, with the innermost first.
inline std::string Tensor(const std::string& name, const std::vector<uint64_t>& extents,
                          uint32_t type, uint64_t offset) {
  std::string bytes = Text(name) + Number(extents.size(), 4);
  for (const uint64_t extent : extents) bytes += Number(extent);
  return bytes + Number(type, 4) + Number(offset);
}

// The header is padded with zeros to the alignment, and the data is all 'x'.
inline std::string GgufFile(const std::vector<std::string>& tensors,
                            const std::vector<std::string>& entries, size_t data_size,
                            size_t alignment = 32) {
  std::string bytes = "GGUF" + Number(3, 4) + Number(tensors.size()) + Number(entries.size());
  for (const std::string& entry : entries) bytes += entry;
  for (const std::string& tensor : tensors) bytes += tensor;
  bytes.resize((bytes.size() + alignment - 1) / alignment * alignment);
  return bytes.append(data_size, 'x');
}

}  // namespace tidegate::test::gguf_bytes

#endif  // TIDEGATE_TESTS_OFFLOAD_GGUF_BYTES_H_
