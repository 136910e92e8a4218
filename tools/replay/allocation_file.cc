#include "tidegate/tools/replay/allocation_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <filesystem>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/atomic_file.h"
#include "tidegate/tools/replay/allocation_csv.h"
#include "tidegate/tools/replay/allocation_table.h"
#include "tidegate/tools/replay/snapshot/convert.h"
#include "tidegate/tools/replay/snapshot/pickle.h"

namespace tidegate::tools {
namespace {

constexpr Bytes kMaxFileSize = 1_GiB;
// In any encoding, this many bytes hold all the text that is searched for a header.
constexpr size_t kStartBytes = 8 * AllocationTable::kHeaderSearchBytes;

absl::Status SystemError() {
  const int error = errno;
  return {error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInvalidArgument,
          std::generic_category().message(error)};
}

absl::StatusOr<std::string> ReadAll(const std::string& path) {
  // Opening a device can block, so the kind is checked first. A named pipe waits for its writer.
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return SystemError();
  if (!S_ISREG(status.st_mode) && !S_ISFIFO(status.st_mode)) {
    return absl::InvalidArgumentError(
        absl::StrCat(S_ISDIR(status.st_mode) ? "a folder" : "a device",
                     ", where a CSV file or a snapshot is needed"));
  }
  const int descriptor = TEMP_FAILURE_RETRY(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY));
  if (descriptor < 0) return SystemError();
  const absl::Cleanup closer = [descriptor] { close(descriptor); };

  std::string bytes;
  std::array<char, 65'536> buffer{};
  for (bool start_checked = false;;) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(descriptor, buffer.data(), buffer.size()));
    if (count < 0) return SystemError();
    if (count == 0) return bytes;
    bytes.append(buffer.data(), count);
    if (bytes.size() < kStartBytes) continue;
    // A foreign file is refused by its start, however large it is.
    if (!std::exchange(start_checked, true) && !Pickle::Begins(bytes))
      TG_RETURN_IF_ERROR(CheckCsvHeader(bytes.substr(0, kStartBytes)));
    if (std::max(Bytes(status.st_size), Bytes(bytes.size())) > kMaxFileSize) {
      return absl::InvalidArgumentError(
          absl::StrCat("the trace is larger than the limit of ", kMaxFileSize));
    }
  }
}

absl::Status WriteAll(const std::string& path, const std::string& bytes) {
  internal::AtomicFile file(path);
  TG_RETURN_IF_ERROR(file.Open());
  TG_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(bytes))));
  return file.Commit();
}

}  // namespace

absl::StatusOr<AllocationList> ParseAllocations(std::string bytes, std::optional<int> device) {
  if (Pickle::Begins(bytes)) return FromSnapshot(bytes, device);
  if (device)
    return absl::InvalidArgumentError("only a memory snapshot has devices to choose from");
  return FromCsv(std::move(bytes));
}

absl::StatusOr<AllocationList> ReadAllocations(const std::string& path, std::optional<int> device) {
  absl::StatusOr<std::string> bytes = ReadAll(path);
  if (!bytes.ok()) return WithContext(bytes.status(), path);
  absl::StatusOr<AllocationList> list = ParseAllocations(*std::move(bytes), device);
  if (!list.ok()) return WithContext(list.status(), path);
  return list;
}

absl::Status SaveAllocations(const AllocationList& list, const std::string& path,
                             const std::string& source) {
  std::error_code absent;
  if (std::filesystem::equivalent(path, source, absent)) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": this is the trace itself. Name another file."));
  }
  const absl::Status status = WriteAll(path, ToCsv(list));
  return status.ok() ? status : WithContext(status, path);
}

}  // namespace tidegate::tools
