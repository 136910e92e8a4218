#include "tidegate/tools/training/checkpoint_record.h"

#include <algorithm>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace tidegate::tools {
namespace {

using Json = nlohmann::json;

// Steps times micro-batches must not overflow.
bool IsCount(const Json& json) {
  return json.is_number_unsigned() && json.get<uint64_t>() < uint64_t{1} << 46U;
}
bool IsText(const Json& json) { return json.is_string(); }

template <bool (*kIs)(const Json&)>
bool IsObjectOf(const Json& json) {
  return json.is_object() && std::all_of(json.begin(), json.end(), kIs);
}

}  // namespace

absl::StatusOr<CheckpointRecord> CheckpointRecord::FromJson(std::string_view text) {
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  absl::Status status;
  const auto read = [&](const char* name, bool (*is_valid)(const Json&), auto& member) {
    const auto field = json.find(name);
    if (field != json.end() && is_valid(*field)) {
      field->get_to(member);
    } else {
      status.Update(absl::InvalidArgumentError(absl::StrCat("its record has no valid ", name)));
    }
  };
  int64_t version = 0;
  read("format_version", IsCount, version);
  if (version > kFormatVersion) {
    return absl::InvalidArgumentError(
        absl::StrCat("it has format version ", version, ", and this release reads versions up to ",
                     kFormatVersion, ". Resume it with a newer Tidegate."));
  }
  CheckpointRecord record;
  read("steps", IsCount, record.steps);
  read("batches", IsCount, record.batches);
  read("decay_steps", IsCount, record.decay_steps);
  read("data_fingerprint", IsText, record.data_fingerprint);
  read("settings", IsObjectOf<IsText>, record.settings);
  read("updates", IsObjectOf<IsCount>, record.updates);
  if (!status.ok()) return status;
  return record;
}

std::string CheckpointRecord::ToJson() const {
  return Json{{"format_version", kFormatVersion},
              {"steps", steps},
              {"batches", batches},
              {"decay_steps", decay_steps},
              {"data_fingerprint", data_fingerprint},
              {"settings", settings},
              {"updates", updates}}
      .dump();
}

}  // namespace tidegate::tools
