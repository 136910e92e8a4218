// The figures of a run, and the ratios between them.

#ifndef TIDEGATE_BENCH_PEERS_REPORT_H_
#define TIDEGATE_BENCH_PEERS_REPORT_H_

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tidegate::peers {

// From an allocator's name to its figure.
using Figures = std::map<std::string_view, double>;

struct Table {
  struct Row {
    std::string name;
    Figures figures;
  };

  // Its key in the JSON.
  std::string id;
  std::string title;
  int decimals = 1;
  // Whether the report's ratios are given for its rows.
  bool compared = false;
  std::vector<Row> rows;
};

// One allocator's figure over another's.
struct Ratio {
  std::string_view name;
  std::string_view of;
  std::string_view over;
};

struct Report {
  std::optional<std::string> gpu;
  std::string processor;
  std::string versions;
  int rounds = 0;
  std::vector<std::string_view> allocators;
  std::vector<Ratio> ratios;
  std::vector<Table> tables;
};

std::string AsText(const Report& report);
std::string AsJson(const Report& report);

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_REPORT_H_
