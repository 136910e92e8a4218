// Reads a table of text however a program or a spreadsheet saved it.
//
// It keeps one row at a time. A reader belongs to one thread. Errors are kInvalidArgument.

#ifndef TIDEGATE_TOOLS_REPLAY_CSV_H_
#define TIDEGATE_TOOLS_REPLAY_CSV_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tidegate::tools {

class CsvReader {
 public:
  static constexpr size_t kMaxColumns = 16'384;

  // `text` must outlive the reader. Lines may end in LF, CRLF or CR.
  CsvReader(std::string_view text, char delimiter) : rest_(text), delimiter_(delimiter) {}

  // Moves to the next row that is neither blank nor a comment ("# ..."). False at the end.
  absl::StatusOr<bool> Next();

  // The current row, without quotes, surrounding space, or empty cells at its end.
  const std::vector<std::string>& cells() const { return cells_; }
  // Where the row starts, counting from 1.
  size_t line() const { return line_; }
  char delimiter() const { return delimiter_; }

 private:
  absl::StatusOr<std::string> ReadCell();

  std::string_view rest_;
  char delimiter_;
  std::vector<std::string> cells_;
  size_t line_ = 0;
  size_t next_line_ = 1;
};

// Reads "1024", "0x400", "1024.00", "1,024", "1 024" or "1.024E+03". It refuses a number whose
// digits were rounded away, or that could be read in two ways in a file with this `delimiter`.
absl::StatusOr<int64_t> ParseInteger(std::string_view cell, char delimiter);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_CSV_H_
