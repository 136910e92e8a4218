#include "tidegate/memory/internal/pool/saved_contents.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

std::byte* EndOf(std::span<std::byte> range) { return range.data() + range.size(); }

// Returns what `part` has in common with `ranges`.
Ranges Overlap(std::span<std::byte> part, const Ranges& ranges) {
  Ranges common;
  for (auto range = std::ranges::upper_bound(ranges, part.data(), {}, EndOf);
       range != ranges.end() && range->data() < EndOf(part); ++range) {
    common.emplace_back(std::max(part.data(), range->data()), std::min(EndOf(part), EndOf(*range)));
  }
  return common;
}

}  // namespace

SavedContents::SavedContents(Backend& backend, Bytes chunk)
    : backend_(backend),
      chunk_size_(chunk),
      host_(Backing::ForHost(backend, chunk, /*pin=*/false, nullptr)) {}

absl::Status SavedContents::Save(const Ranges& ranges, StreamHandle stream) {
  std::vector<Chunk> planned;
  for (std::span<std::byte> rest : ranges) {
    while (!rest.empty()) {
      if (planned.empty() || planned.back().size == chunk_size_) planned.emplace_back();
      Chunk& chunk = planned.back();
      const Bytes size = std::min(Bytes(rest.size()), chunk_size_ - chunk.size);
      chunk.parts.push_back(rest.first(size.count()));
      chunk.size += size;
      rest = rest.subspan(size.count());
    }
  }
  for (Chunk& chunk : planned) {
    const absl::StatusOr<std::byte*> host = host_->Allocate(InPages(chunk.size));
    if (!host.ok()) return WithContext(host.status(), "the host has no room for the contents");
    std::byte* to = chunk.host = *host;
    for (const std::span<std::byte> part : chunks_.emplace_back(std::move(chunk)).parts) {
      TG_RETURN_IF_ERROR(backend_.Copy(stream, to, part.data(), Bytes(part.size())));
      to += part.size();
    }
  }
  return absl::OkStatus();
}

absl::Status SavedContents::Restore(const Ranges& ranges, StreamHandle stream) {
  for (const Chunk& chunk : chunks_) {
    const std::byte* from = chunk.host;
    for (const std::span<std::byte> part : chunk.parts) {
      for (const std::span<std::byte> wanted : Overlap(part, ranges)) {
        TG_RETURN_IF_ERROR(backend_.Copy(
            stream, wanted.data(), from + (wanted.data() - part.data()), Bytes(wanted.size())));
      }
      from += part.size();
    }
  }
  return absl::OkStatus();
}

void SavedContents::KeepOnly(const Ranges& ranges) {
  const auto is_wanted = [&](std::span<std::byte> part) { return !Overlap(part, ranges).empty(); };
  std::erase_if(chunks_, [&](const Chunk& chunk) {
    if (std::ranges::any_of(chunk.parts, is_wanted)) return false;
    // Only unpinning can fail, and the chunk is not pinned.
    host_->GiveBack(chunk.host, InPages(chunk.size)).IgnoreError();
    return true;
  });
}

Bytes SavedContents::size() const {
  Bytes total;
  for (const Chunk& chunk : chunks_) total += chunk.size;
  return total;
}

}  // namespace tidegate::internal
