#include "tidegate/bench/peers/report.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace tidegate::peers {
namespace {

constexpr int kNameWidth = 28;

int ColumnWidth(std::string_view allocator) {
  return std::max(12, static_cast<int>(allocator.size()) + 2);
}

void AppendTable(const Report& report, const Table& table, std::string& text) {
  absl::StrAppendFormat(&text, "\n%s\n  %*s", table.title, kNameWidth, "");
  for (const std::string_view name : report.allocators) {
    absl::StrAppendFormat(&text, "%*s", ColumnWidth(name), name);
  }
  for (const Table::Row& row : table.rows) {
    absl::StrAppendFormat(&text, "\n  %-*s", kNameWidth, row.name);
    for (const std::string_view name : report.allocators) {
      const auto figure = row.figures.find(name);
      absl::StrAppendFormat(&text, "%*s", ColumnWidth(name),
                            figure == row.figures.end()
                                ? "-"
                                : absl::StrFormat("%.*f", table.decimals, figure->second));
    }
  }
  text += '\n';
}

}  // namespace

std::string AsText(const Report& report) {
  std::string text = absl::StrFormat(
      "%s\n%s; %s. Times are medians of %d turns.\n",
      report.gpu.has_value()
          ? "Over NVIDIA's driver, on " + *report.gpu + "."
          : "Stand-in figures: they measure the allocators' own code, not a driver.",
      report.processor, report.versions, report.rounds);
  for (const Table& table : report.tables) AppendTable(report, table, text);

  std::vector<std::string_view> figures;
  for (const Aim& aim : report.aims) {
    if (std::ranges::count(figures, aim.figure) == 0) figures.push_back(aim.figure);
  }
  for (const std::string_view figure : figures) {
    absl::StrAppendFormat(&text, "\nAim: %s\n", figure);
    for (const Aim& aim : report.aims) {
      if (aim.figure != figure) continue;
      absl::StrAppendFormat(&text, "  %-*s%12.3f  %-8s%10.3f  %s\n", kNameWidth, aim.work,
                            aim.value, aim.at_least ? "at least" : "at most", aim.limit,
                            aim.met() ? "met" : "MISSED");
    }
  }
  if (!report.aims.empty()) {
    absl::StrAppendFormat(&text, "\n%d of %d met.\n", std::ranges::count_if(report.aims, &Aim::met),
                          report.aims.size());
  }
  return text;
}

std::string AsJson(const Report& report) {
  using Json = nlohmann::ordered_json;
  Json json = {{"gpu", report.gpu.has_value() ? Json(*report.gpu) : Json()},
               {"processor", report.processor},
               {"versions", report.versions},
               {"rounds", report.rounds},
               {"allocators", report.allocators},
               {"tables", Json::object()},
               {"aims", Json::array()}};
  for (const Table& table : report.tables) {
    Json rows = Json::array();
    for (const Table::Row& row : table.rows) {
      rows.push_back({{"name", row.name}, {"figures", row.figures}});
    }
    json["tables"][table.id] = {{"title", table.title}, {"rows", rows}};
  }
  for (const Aim& aim : report.aims) {
    json["aims"].push_back({{"figure", aim.figure},
                            {"work", aim.work},
                            {"value", aim.value},
                            {aim.at_least ? "at_least" : "at_most", aim.limit},
                            {"met", aim.met()}});
  }
  // A file's name need not be UTF-8.
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace tidegate::peers
