#include "tidegate/io/mapping.h"

#include <sys/mman.h>

#include <cerrno>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

absl::Status CannotMap(std::string_view what, int error) {
  return absl::UnavailableError(
      absl::StrCat(what, ": cannot be mapped: ", std::generic_category().message(error),
                   error == ENOMEM ? ". Raise vm.max_map_count, or `ulimit -v` and `-d`." : ""));
}

// A null `address` lets the kernel choose one.
void* MapFile(std::byte* address, Bytes size, const File& file, uint64_t offset,
              Mapping::Mode mode) {
  const int flags = (mode == Mapping::Mode::kPrivate ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED) |
                    (address != nullptr ? MAP_FIXED : 0);
  return mmap(address, size.count(), PROT_READ | PROT_WRITE, flags, file.descriptor(),
              static_cast<off_t>(offset));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mapping>> Mapping::Of(const File& file, uint64_t offset, Bytes size,
                                                     Mode mode) {
  void* const address = MapFile(nullptr, size, file, offset, mode);
  if (address == MAP_FAILED) return CannotMap(file.info().path, errno);
  return std::make_unique<Mapping>(std::span(static_cast<std::byte*>(address), size.count()));
}

absl::StatusOr<std::unique_ptr<Mapping>> Mapping::Reserve(Bytes size) {
  void* const address =
      mmap(nullptr, size.count(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    const int error = errno;
    return CannotMap(size.ToString(), error);
  }
  return std::make_unique<Mapping>(std::span(static_cast<std::byte*>(address), size.count()));
}

Mapping::~Mapping() { munmap(pages_.data(), pages_.size()); }

absl::Status Mapping::Replace(uint64_t start, Bytes size, const File& file, uint64_t offset,
                              Mode mode) const {
  if (MapFile(&pages_[start], size, file, offset, mode) != MAP_FAILED) return absl::OkStatus();
  return CannotMap(file.info().path, errno);
}

void Mapping::Drop(uint64_t start, Bytes size) const {
  madvise(&pages_[start], size.count(), MADV_DONTNEED);
}

}  // namespace tidegate::internal
