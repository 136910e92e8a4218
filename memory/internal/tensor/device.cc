#include "tidegate/memory/internal/tensor/device.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

TensorDevice::TensorDevice(std::shared_ptr<SyncManager> sync, Pool pool, PinnedArena arena,
                           bool host_accessible, Observer observer)
    : sync_(std::move(sync)),
      pool_(std::move(pool)),
      arena_(std::move(arena)),
      host_accessible_(host_accessible),
      observer_(observer ? std::make_shared<const Observer>(std::move(observer)) : nullptr) {}

absl::Status TensorDevice::Check(const Stream& stream) const {
  TG_RETURN_IF_ERROR(sync_->Check(stream));
  if (stream.device() == pool_.device()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("a tensor on device ", pool_.device(),
                                                 " cannot be made with a stream of device ",
                                                 stream.device()));
}

absl::StatusOr<std::optional<HostBuffer>> TensorDevice::Staging(Bytes size) const {
  if (host_accessible_) return std::nullopt;
  absl::StatusOr<HostBuffer> buffer = HostBuffer::Allocate(arena_, size, "tensor transfer");
  if (absl::IsResourceExhausted(buffer.status())) return std::nullopt;
  return buffer;
}

absl::Status TensorDevice::Upload(const Blob& to, HostTensor value, const Stream& stream,
                                  std::source_location where) const {
  const std::span<const std::byte> bytes = value.bytes();
  if (bytes.empty()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(std::optional<HostBuffer> source, Staging(to.size()));
  if (source) {
    TG_ASSIGN_OR_RETURN(const WriteView view, source->WriteOnHost(where));
    std::ranges::copy(bytes, view.data());
  } else {
    // The buffer is only ever read.
    TG_ASSIGN_OR_RETURN(source, HostBuffer::Wrap(sync_, const_cast<std::byte*>(bytes.data()),
                                                 to.size(), [value = std::move(value)] {}));
  }
  return Transfer(TransferEvent::Kind::kUpload, to, *source, Bytes(), stream, where);
}

absl::Status TensorDevice::Transfer(TransferEvent::Kind kind, const Buffer& to, const Buffer& from,
                                    Bytes from_offset, const Stream& stream,
                                    std::source_location where) const {
  const CopyRange range = {.from_offset = from_offset, .size = to.size()};
  if (observer_ == nullptr) return Copy(to, from, stream, range, where);

  const std::string_view label = (kind == TransferEvent::Kind::kUpload ? to : from).label();
  const TransferEvent start = {
      .kind = kind, .id = transfers_++, .size = to.size(), .stream = stream, .label = label};
  (*observer_)(start);
  const auto end = [observer = observer_, start,
                    label = std::string(label)](const absl::Status& status) {
    TransferEvent event = start;
    event.phase = TransferEvent::Phase::kEnd;
    event.label = label;
    event.status = status;
    (*observer)(event);
  };
  absl::Status status = Copy(to, from, stream, range, where);
  if (status.ok()) status = sync_->OnComplete(to.ready(), end);
  if (!status.ok()) end(status);
  return status;
}

}  // namespace tidegate::internal
