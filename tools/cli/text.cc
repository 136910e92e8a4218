#include "tidegate/tools/cli/text.h"

#include <algorithm>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "rapidjson/encodedstream.h"
#include "rapidjson/encodings.h"
#include "rapidjson/memorystream.h"

namespace tidegate::tools {
namespace {

// A string, as one of RapidJSON's output streams.
struct StringOutput {
  using Ch = char;
  void Put(char byte) { text += byte; }
  std::string text;
};

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes, size_t enough) {
  rapidjson::MemoryStream source(bytes.data(), bytes.size());
  // This stream finds the encoding by itself. It gives a zero at the end.
  rapidjson::AutoUTFInputStream<unsigned, rapidjson::MemoryStream> input(source);
  if (input.GetType() == rapidjson::kUTF8) {
    if (input.HasBOM()) bytes.erase(0, 3);
    return bytes;
  }
  using Transcoder = rapidjson::Transcoder<rapidjson::AutoUTF<unsigned>, rapidjson::UTF8<>>;
  StringOutput output;
  bool valid = true;
  while (valid && input.Peek() != 0) {
    if (output.text.size() >= enough) return std::move(output.text);
    valid = Transcoder::Transcode(input, output);
  }
  // A zero before the end, or half a character at the end, must not pass for the whole text.
  if (valid && source.Tell() == bytes.size() && bytes.size() % 2 == 0)
    return std::move(output.text);
  return absl::InvalidArgumentError(absl::StrCat("line ", std::ranges::count(output.text, '\n') + 1,
                                                 ": the file is not text, or is damaged here"));
}

}  // namespace tidegate::tools
