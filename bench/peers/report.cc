#include "tidegate/bench/peers/report.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

namespace tidegate::peers {
namespace {

constexpr int kNameWidth = 20;

double ValueOf(const Ratio& ratio, const Figures& figures) {
  return figures.at(ratio.of) / figures.at(ratio.over);
}

void AppendCell(std::string_view column, std::string_view cell, std::string& text) {
  absl::StrAppendFormat(&text, "%*s", std::max(10, static_cast<int>(column.size()) + 2), cell);
}

void AppendTable(const Report& report, const Table& table, std::string& text) {
  std::vector<std::string_view> allocators = report.allocators;
  std::erase_if(allocators,
                [&](std::string_view name) { return !table.rows[0].figures.contains(name); });
  const std::vector<Ratio> ratios = table.compared ? report.ratios : std::vector<Ratio>();

  absl::StrAppendFormat(&text, "\n%s\n  %*s", table.title, kNameWidth, "");
  for (const std::string_view name : allocators) AppendCell(name, name, text);
  for (const Ratio& ratio : ratios) AppendCell(ratio.name, ratio.name, text);
  for (const Table::Row& row : table.rows) {
    absl::StrAppendFormat(&text, "\n  %-*s", kNameWidth, row.name);
    for (const std::string_view name : allocators)
      AppendCell(name, absl::StrFormat("%.*f", table.decimals, row.figures.at(name)), text);
    for (const Ratio& ratio : ratios)
      AppendCell(ratio.name, absl::StrFormat("%.3f", ValueOf(ratio, row.figures)), text);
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
  return text;
}

std::string AsJson(const Report& report) {
  using Json = nlohmann::ordered_json;
  Json json = {{"gpu", report.gpu.has_value() ? Json(*report.gpu) : Json()},
               {"processor", report.processor},
               {"versions", report.versions},
               {"rounds", report.rounds},
               {"allocators", report.allocators},
               {"tables", Json::object()}};
  for (const Table& table : report.tables) {
    Json rows = Json::array();
    for (const Table::Row& row : table.rows) {
      rows.push_back({{"name", row.name}, {"figures", row.figures}});
      if (!table.compared) continue;
      for (const Ratio& ratio : report.ratios)
        rows.back()["ratios"][ratio.name] = ValueOf(ratio, row.figures);
    }
    json["tables"][table.id] = {{"title", table.title}, {"rows", rows}};
  }
  // A file's name need not be UTF-8.
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace tidegate::peers
