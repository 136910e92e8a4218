// Writes plain data as a pickle, with only the opcodes that PyTorch's viewer decodes in a browser.
//
// Thread-compatible.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_PICKLE_WRITER_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_PICKLE_WRITER_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"

namespace tidegate::internal {

class PickleWriter {
 public:
  using Body = absl::FunctionRef<void()>;

  void Integer(uint64_t value);
  // Accepts any bytes, and escapes those that are not printable UTF-8.
  void Text(std::string_view text);

  // `fields` calls Field() any number of times.
  void Dict(Body fields);
  void Field(std::string_view key, Body value);
  void Field(std::string_view key, uint64_t value);
  void Field(std::string_view key, std::string_view value);

  // `items` calls Item() any number of times.
  void List(Body items);
  void Item(Body value);

  void Pair(uint64_t first, uint64_t second);

  // Writes `value` the first time that `key` is given, and a reference to it after that.
  void Shared(std::string_view key, Body value);

  // REQUIRES: one value was written at the top.
  std::string Finish() &&;

 private:
  using Memo = absl::flat_hash_map<std::string, uint32_t>;

  void Memoized(Memo& memo, std::string_view key, Body value);
  void Opcode(char opcode, uint64_t argument, int argument_bytes);

  // The pickle uses protocol 2, the oldest that the viewer reads.
  std::string bytes_ = "\x80\x02";
  Memo texts_;
  Memo shared_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_PICKLE_WRITER_H_
