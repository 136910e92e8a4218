#include "tidegate/tools/cli/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"
#include "tidegate/tools/cli/terminal.h"

namespace tidegate::tools {

std::string Count(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

Report Report::For(const DeviceInfo& device, const std::string& note) {
  Report report;
  report.fields["device"] = device.name;
  report.lines.emplace_back("device", absl::StrCat(device.name, " (", device.description, ")"));
  if (!note.empty()) report.lines.emplace_back("", absl::StrCat("chosen by auto: ", note));
  return report;
}

void Report::AddCheck(bool checked) {
  fields["checked"] = checked;
  if (checked) lines.emplace_back("checked", "no races");
}

void Report::AddVerdict(const Verdict& verdict) {
  fields["verdict"] = verdict.text;
  fields["first_pass_wait_seconds"] = absl::ToDoubleSeconds(verdict.first.waited);
  if (verdict.steady.passes > 0) fields["wait_share"] = verdict.steady.wait_share();
  if (verdict.budget) fields["suggested_budget_bytes"] = verdict.budget->count();
  lines.emplace_back("verdict", verdict.text);
}

std::string Report::ToJson() const {
  nlohmann::json object;
  for (const auto& [key, field] : fields) {
    object[key] = std::visit([](const auto& value) { return nlohmann::json(value); }, field);
  }
  return object.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) +
         "\n";
}

std::string Report::ToText() const {
  std::string text;
  for (const auto& [label, line] : lines) {
    absl::StrAppendFormat(&text, "%-10s%s\n", label, Printable(line));
  }
  return text;
}

}  // namespace tidegate::tools
