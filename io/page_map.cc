#include "tidegate/io/page_map.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>

#include "tidegate/io/mapping.h"

namespace tidegate::internal {
namespace {

constexpr size_t kPage = Mapping::kPage.count();

void AddPage(std::vector<std::span<std::byte>>& runs, std::byte* page) {
  if (runs.empty() || runs.back().data() + runs.back().size() != page) runs.emplace_back(page, 0);
  runs.back() = {runs.back().data(), runs.back().size() + kPage};
}

}  // namespace

std::unique_ptr<PageMap> PageMap::Open() {
  const int descriptor = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  auto map = std::make_unique<PageMap>(descriptor);
  // A sandbox may imitate the file with zeros, so try it on a page that is known to be written.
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
    const size_t position = reinterpret_cast<uintptr_t>(pages.data()) / kPage * sizeof(uint64_t);
    const ssize_t read =
        pread(descriptor_, entries.data(), count * sizeof(uint64_t), static_cast<off_t>(position));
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
