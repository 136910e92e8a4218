// What a subcommand found, in one form for scripts and one for people. Thread-compatible.

#ifndef TIDEGATE_TOOLS_CLI_REPORT_H_
#define TIDEGATE_TOOLS_CLI_REPORT_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "tidegate/device/backend.h"
#include "tidegate/offload/verdict.h"

namespace tidegate::tools {

// "1 layer", "2 layers".
std::string Count(uint64_t count, std::string_view noun);

struct Report {
  using Table = std::map<std::string, uint32_t>;
  using List = std::vector<std::string>;

  // A report that so far names only the device. `note` says why "auto" chose it.
  static Report For(const DeviceInfo& device, const std::string& note);

  // Says whether the race checker was on. A run with a race fails, and so has no report.
  void AddCheck(bool checked);

  void AddVerdict(const Verdict& verdict);

  // One object on one line, in ASCII.
  std::string ToJson() const;
  // Safe to show on a terminal, whatever the lines hold.
  std::string ToText() const;

  // The members of the JSON object.
  std::map<std::string, std::variant<uint64_t, double, bool, std::string, Table, List>> fields;
  // The lines of the summary, each a label and its text.
  std::vector<std::pair<std::string, std::string>> lines;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_REPORT_H_
