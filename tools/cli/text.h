// Turns the bytes of a text file into text, however an editor or a spreadsheet saved it.

#ifndef TIDEGATE_TOOLS_CLI_TEXT_H_
#define TIDEGATE_TOOLS_CLI_TEXT_H_

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace tidegate::tools {

// Converts UTF-16 and UTF-32 to UTF-8, and drops a byte-order mark. Other bytes are returned as
// they are, so a note in a Windows code page does not spoil a table of numbers.
//
// It may stop once it has `enough` bytes of text. An error is kInvalidArgument, and names the line.
absl::StatusOr<std::string> DecodeText(std::string bytes, size_t enough = std::string::npos);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_TEXT_H_
