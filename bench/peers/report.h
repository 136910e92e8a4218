// The figures of a run, and how they stand against the project's aims.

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
  std::vector<Row> rows;
};

struct Aim {
  std::string figure;
  std::string work;
  double value = 0;
  double limit = 0;
  bool at_least = false;

  bool met() const { return at_least ? value >= limit : value <= limit; }
};

struct Report {
  std::optional<std::string> gpu;
  std::string processor;
  std::string versions;
  int rounds = 0;
  std::vector<std::string_view> allocators;
  std::vector<Table> tables;
  std::vector<Aim> aims;
};

std::string AsText(const Report& report);
std::string AsJson(const Report& report);

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_REPORT_H_
