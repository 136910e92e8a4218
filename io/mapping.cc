#include "tidegate/io/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

constexpr size_t kPage = Mapping::kPage.count();

absl::Status CannotMap(std::string_view what, int error) {
  return absl::UnavailableError(
      absl::StrCat(what, ": cannot be mapped: ", std::generic_category().message(error),
                   error == ENOMEM ? ". Raise vm.max_map_count, or `ulimit -v` and `-d`." : ""));
}

void AddPage(std::vector<std::span<std::byte>>& runs, std::byte* page) {
  if (runs.empty() || runs.back().data() + runs.back().size() != page) runs.emplace_back(page, 0);
  runs.back() = {runs.back().data(), runs.back().size() + kPage};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mapping>> Mapping::Of(const File& file, uint64_t offset, Bytes size,
                                                     Writes writes) {
  const int flags = writes == Writes::kStayPrivate ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED;
  void* const address = mmap(nullptr, size.count(), PROT_READ | PROT_WRITE, flags,
                             file.descriptor(), static_cast<off_t>(offset));
  if (address == MAP_FAILED) return CannotMap(file.info().path, errno);
  return std::make_unique<Mapping>(std::span(static_cast<std::byte*>(address), size.count()));
}

Mapping::~Mapping() {
  if (!pages_.empty()) munmap(pages_.data(), pages_.size());
}

absl::Status Mapping::Become(std::unique_ptr<Mapping> other) {
  // In one step, so that a thread that reads meanwhile finds one or the other.
  if (mremap(other->pages_.data(), pages_.size(), pages_.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
             pages_.data()) == MAP_FAILED) {
    return CannotMap("the spill file", errno);
  }
  other->pages_ = {};
  return absl::OkStatus();
}

void Mapping::Drop() const { madvise(pages_.data(), pages_.size(), MADV_DONTNEED); }

std::unique_ptr<PageMap> PageMap::Open() {
  const int descriptor = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  auto map = std::make_unique<PageMap>(descriptor);
  // An imitation of the file may say that no page is the process's own. This one is.
  alignas(kPage) std::array<std::byte, kPage> page{};
  const absl::StatusOr<TouchedPages> found = map->Scan(page);
  return found.ok() && !found->written.empty() ? std::move(map) : nullptr;
}

PageMap::~PageMap() { close(descriptor_); }

absl::StatusOr<TouchedPages> PageMap::Scan(std::span<std::byte> pages) const {
  // As the kernel's admin-guide/mm/pagemap defines them.
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  constexpr uint64_t kOfAFile = uint64_t{1} << 61;
  TouchedPages touched;
  std::array<uint64_t, 2048> entries;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  while (!pages.empty()) {
    const size_t count = std::min(entries.size(), pages.size() / kPage);
    const size_t place = reinterpret_cast<uintptr_t>(pages.data()) / kPage * sizeof(uint64_t);
    const ssize_t read =
        pread(descriptor_, entries.data(), count * sizeof(uint64_t), static_cast<off_t>(place));
    if (read < 0 && errno == EINTR) continue;
    if (read <= 0) return absl::UnavailableError("cannot read /proc/self/pagemap");
    for (const uint64_t entry : std::span(entries).first(read / sizeof(uint64_t))) {
      if ((entry & kPresentOrSwapped) != 0) {
        touched.any = true;
        if ((entry & kOfAFile) == 0) AddPage(touched.written, pages.data());
      }
      pages = pages.subspan(kPage);
    }
  }
  return touched;
}

TouchedPages ComparePages(std::span<std::byte> pages, std::span<const std::byte> original) {
  TouchedPages touched = {.any = true};
  for (size_t at = 0; at < pages.size(); at += kPage) {
    if (std::memcmp(&pages[at], &original[at], kPage) != 0) AddPage(touched.written, &pages[at]);
  }
  return touched;
}

}  // namespace tidegate::internal
