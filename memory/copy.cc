#include "tidegate/memory/copy.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/blob/buffer_state.h"

namespace tidegate {
namespace {

using internal::Access;
using internal::BufferState;

absl::Status CheckBounds(const Buffer& buffer, Bytes offset, Bytes size, const char* side) {
  if (offset <= buffer.size() && size <= buffer.size() - offset) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("cannot copy ", size.count(), " bytes at offset ",
                                            offset.count(), ": the ", side, " has only ",
                                            buffer.size().count()));
}

}  // namespace

absl::Status Copy(const Buffer& to, const Buffer& from, const Stream& stream,
                  const CopyRange& range, std::source_location where) {
  const Bytes size = range.size.value_or(Excess(from.size(), range.from_offset));
  TG_RETURN_IF_ERROR(CheckBounds(from, range.from_offset, size, "source"));
  TG_RETURN_IF_ERROR(CheckBounds(to, range.to_offset, size, "target"));
  if (size == Bytes()) return absl::OkStatus();
  const auto [low, high] = std::minmax(range.to_offset, range.from_offset);
  if (BufferState::Of(to) == BufferState::Of(from) && high - low < size) {
    return absl::InvalidArgumentError("the source and the target of a copy overlap");
  }

  const internal::Use read = {stream, Access::kRead, where, true};
  const internal::Use write = {stream, Access::kWrite, where, true};
  TG_ASSIGN_OR_RETURN(auto source, BufferState::Open(from, read));
  TG_ASSIGN_OR_RETURN(auto target, BufferState::Open(to, write));
  BufferState& state = *BufferState::Of(to);
  // On both sides of the call, as a view does, so that a checker has the labels and the caller's
  // line whether the copy is the later or the earlier half of a race.
  const auto annotate = [&] {
    BufferState::Of(from)->Annotate(read, range.from_offset, size);
    state.Annotate(write, range.to_offset, size);
  };
  annotate();
  TG_RETURN_IF_ERROR(state.sync().backend().Copy(stream.handle(),
                                                 state.address() + range.to_offset.count(),
                                                 from.address() + range.from_offset.count(), size));
  annotate();
  source.Close();  // First, so that the one record covers both.
  return target.CloseAndRecord().status();
}

absl::Status Fill(const Blob& to, std::byte value, const Stream& stream,
                  std::source_location where) {
  if (to.empty()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const WriteView view, to.Write(stream, where));
  return BufferState::Of(to)->sync().backend().Fill(stream.handle(), view.data(), value,
                                                    view.size());
}

}  // namespace tidegate
