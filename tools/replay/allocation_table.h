// Finds the header in a CSV file of allocations, and gives the cells of each later row by the name
// of their column.
//
// It belongs to one thread. Errors are kInvalidArgument; the caller adds line() to them.

#ifndef TIDEGATE_TOOLS_REPLAY_ALLOCATION_TABLE_H_
#define TIDEGATE_TOOLS_REPLAY_ALLOCATION_TABLE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/tools/replay/csv.h"

namespace tidegate::tools {

class AllocationTable {
 public:
  enum class Column : uint8_t { kId, kLower, kUpper, kSize, kStream, kUsedOn, kAction, kPointer };

  // Leaves room above the header for a title, notes, or Excel's "sep=" line.
  static constexpr size_t kHeaderSearchBytes = 65'536;

  // `text` must outlive the table. Errors here carry their own line.
  static absl::StatusOr<AllocationTable> Open(std::string_view text);

  bool is_rmm_log() const { return Has(Column::kAction) && Has(Column::kPointer); }

  // Moves to the next row of data. False at the end.
  absl::StatusOr<bool> Next();
  bool AtLastRow() const;
  size_t line() const { return reader_.line(); }

  // Empty if the row or the file has no such cell.
  std::string_view Text(Column column) const;
  absl::StatusOr<int64_t> Integer(Column column) const;
  char delimiter() const { return reader_.delimiter(); }

 private:
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"id", "lower", "upper", "size", "stream", "usedon", "action", "pointer"});

  AllocationTable(std::string_view text, char delimiter) : reader_(text, delimiter) {}

  bool Has(Column column) const { return positions_[static_cast<size_t>(column)].has_value(); }
  bool HoldsData() const;
  // Takes the current row for the header. False if it is not one.
  absl::StatusOr<bool> AdoptHeader();

  CsvReader reader_;
  std::vector<std::string> header_;
  std::array<std::optional<size_t>, kNames.size()> positions_;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_ALLOCATION_TABLE_H_
