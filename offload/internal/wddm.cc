#include "tidegate/offload/internal/wddm.h"

#include <unistd.h>

#include <cstdlib>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

absl::StatusOr<bool> BatchesSubmissions(Backend& backend, int device) {
  const char* const variable =
      std::getenv("TIDEGATE_WDDM_WORKAROUND");  // NOLINT(concurrency-mt-unsafe)
  if (const std::string_view value = variable == nullptr ? "" : variable; !value.empty()) {
    if (value == "0" || value == "1") return value == "1";
    return absl::InvalidArgumentError(absl::StrCat("TIDEGATE_WDDM_WORKAROUND is ", Quote(value),
                                                   ". Set it to 0 or 1, or unset it."));
  }
  // Under WSL, containers included, the GPU is reached through this device and Windows' driver.
  if (access("/dev/dxg", F_OK) != 0) return false;
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, backend.DescribeDevice(device));
  return info.name.starts_with("cuda");
}

}  // namespace

absl::StatusOr<WddmWorkaround> WddmWorkaround::For(SyncManager& sync, int device) {
  TG_ASSIGN_OR_RETURN(const bool batches, BatchesSubmissions(sync.backend(), device));
  return WddmWorkaround(batches ? &sync : nullptr);
}

}  // namespace tidegate::internal
