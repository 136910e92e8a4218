// The steps on blobs and host buffers.

#include <algorithm>
#include <span>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/copy.h"
#include "tidegate/tests/stress/random/interpreter.h"

namespace tidegate::test {

absl::StatusOr<Interpreter::Item> Interpreter::NewItem(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  Item item = {.allocated_on = stream, .model = std::make_shared<Contents>(step.size)};
  const Bytes size(step.size);
  const uint32_t kind = dice_.Below(12);
  if (kind < 8) {
    TG_ASSIGN_OR_RETURN(const Pool pool, PoolOf(stream));
    item.blob = Blob(pool, stream, size, "blob");
  } else if (kind < 10) {
    if (!arena_) arena_.emplace(sync_, Budget(8_KiB, *this), ArenaOptions{.chunk = 4_KiB});
    TG_ASSIGN_OR_RETURN(item.host, HostBuffer::Allocate(*arena_, size, "pinned"));
  } else if (kind == 10) {
    Contents& memory = pageable_.emplace_back(step.size);
    const auto scribble = [this, &memory] {
      --owed_;
      std::ranges::fill(memory, kSimPoison);
    };
    TG_ASSIGN_OR_RETURN(item.host,
                        HostBuffer::Wrap(sync_, memory.data(), size, scribble, "pageable"));
    ++owed_;
  } else {
    const int device = stream.device();
    TG_ASSIGN_OR_RETURN(std::byte* const memory, backend_->Allocate(device, size));
    ++owed_;
    ++wrapped_blobs_;
    const auto free = [=, this] {
      --owed_;
      --wrapped_blobs_;
      // Twice, so that an injected failure leaks nothing of the program's own.
      if (!backend_->Free(device, memory, size).ok())
        backend_->Free(device, memory, size).IgnoreError();
    };
    absl::StatusOr<Blob> wrapped = Blob::Wrap(sync_, stream, memory, size, free, "wrapped");
    if (!wrapped.ok()) free();
    TG_ASSIGN_OR_RETURN(item.blob, std::move(wrapped));
  }
  return item;
}

absl::StatusOr<Interpreter::Item> Interpreter::ItemIn(size_t slot, const Step& step) {
  if (items_[slot].model == nullptr) {
    TG_ASSIGN_OR_RETURN(items_[slot], NewItem(step));
  }
  return items_[slot];
}

Bytes Interpreter::Evict() {
  for (Item& item : items_) {
    if (item.blob.address() != nullptr) return std::exchange(item, {}).blob.size();
  }
  return {};
}

bool Interpreter::Forbidden(const Item& item, const Stream& stream, bool write) const {
  const bool on_host = stream == Stream();
  if (!item.blob.empty()) {
    if (on_host && !program_.sim.host_accessible) return true;
    // A first use from elsewhere allocates on the blob's own stream, which may be gone.
    if (item.blob.address() == nullptr &&
        (on_host || stream.device() != item.allocated_on.device()) &&
        !sync_->Check(item.allocated_on).ok()) {
      return true;
    }
  }
  return std::ranges::any_of(views_, [&](const OpenedView& view) {
    return view.model == item.model && view.stream != stream &&
           (write || view.writer.data() != nullptr);
  });
}

absl::Status Interpreter::Expect(bool forbidden, const absl::Status& status) {
  if (!forbidden) return status;
  if (status.ok()) return absl::DataLossError("an access that conflicts was allowed");
  return absl::IsFailedPrecondition(status) ? absl::CancelledError() : status;
}

absl::StatusOr<Interpreter::OpenedView> Interpreter::Open(const Step& step, bool write) {
  TG_ASSIGN_OR_RETURN(const Item item, ItemIn(step.slot, step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  const bool forbidden = Forbidden(item, stream, write);
  OpenedView view = {.model = item.model, .stream = stream};
  const auto keep = [&](auto& target, auto opened) {
    TG_RETURN_IF_ERROR(Expect(forbidden, opened.status()));
    target = *std::move(opened);
    return absl::OkStatus();
  };
  TG_RETURN_IF_ERROR(write ? keep(view.writer, item.buffer().Write(stream))
                           : keep(view.reader, item.buffer().Read(stream)));
  return view;
}

absl::Status Interpreter::Write(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Item item, ItemIn(step.slot, step));
  if (step.variant % 3 == 0 && !item.blob.empty()) {
    TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
    const bool forbidden = Forbidden(item, stream, true);
    const std::byte value = NewValue();
    TG_RETURN_IF_ERROR(Expect(forbidden, Fill(item.blob, value, stream)));
    std::ranges::fill(*item.model, value);
    return absl::OkStatus();
  }
  TG_ASSIGN_OR_RETURN(OpenedView view, Open(step, true));
  TG_RETURN_IF_ERROR(SubmitWrite(view.stream, view.writer.data(), *view.model));
  return step.variant % 4 == 0 ? view.writer.CloseAndRecord().status() : absl::OkStatus();
}

absl::Status Interpreter::Read(const Step& step) {
  TG_ASSIGN_OR_RETURN(const OpenedView view, Open(step, false));
  return SubmitRead(view.stream, view.reader.data(), *view.model);
}

absl::Status Interpreter::Copy(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Item from, ItemIn(step.slot, step));
  TG_ASSIGN_OR_RETURN(const Item to, ItemIn(step.other, step));
  if (from.model == to.model) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  const size_t most = std::min(from.model->size(), to.model->size());
  const size_t size = step.variant % 2 == 0 ? most : 1 + step.size % most;
  const std::span source = std::span(*from.model).first(size);
  const std::span target = std::span(*to.model).last(size);
  const CopyRange range = {.to_offset = Bytes(to.model->size() - size), .size = Bytes(size)};
  const bool forbidden = Forbidden(from, stream, false) || Forbidden(to, stream, true);
  const absl::Status status = tidegate::Copy(to.buffer(), from.buffer(), stream, range);
  if (status.ok()) std::ranges::copy(source, target.begin());
  // The record after it may be what failed.
  if (!status.ok() && faulted()) std::ranges::fill(target, kUnknown);
  return Expect(forbidden, status);
}

absl::Status Interpreter::TouchOnHost(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Item item, ItemIn(step.slot, step));
  const bool write = step.variant % 2 == 0;
  const bool forbidden = Forbidden(item, Stream(), write);
  if (write) {
    const absl::StatusOr<WriteView> view = item.buffer().WriteOnHost();
    TG_RETURN_IF_ERROR(Expect(forbidden, view.status()));
    Compare(view->data(), *item.model);
    std::ranges::fill(*item.model, NewValue());
    std::ranges::copy(*item.model, view->data());
  } else {
    const absl::StatusOr<ReadView> view = item.buffer().ReadOnHost();
    TG_RETURN_IF_ERROR(Expect(forbidden, view.status()));
    Compare(view->data(), *item.model);
  }
  return absl::OkStatus();
}

absl::Status Interpreter::Borrow(const Step& step) {
  TG_ASSIGN_OR_RETURN(Item item, ItemIn(step.slot, step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  TG_ASSIGN_OR_RETURN(item.blob, item.blob.Borrow(stream));
  items_[step.other] = std::move(item);
  return absl::OkStatus();
}

absl::Status Interpreter::Drop(const Step& step) {
  items_[step.slot] = {};
  return absl::OkStatus();
}

absl::Status Interpreter::OpenView(const Step& step) {
  TG_RETURN_IF_ERROR(CloseView(step));
  TG_ASSIGN_OR_RETURN(views_[step.other % views_.size()], Open(step, step.variant % 2 == 0));
  return absl::OkStatus();
}

absl::Status Interpreter::UseView(const Step& step) {
  OpenedView& view = views_[step.other % views_.size()];
  if (view.model == nullptr) TG_RETURN_IF_ERROR(OpenView(step));
  if (!sync_->Check(view.stream).ok()) return absl::OkStatus();
  // The work then lies in a later epoch than the one in which the view opened.
  if (step.variant % 3 == 0) TG_RETURN_IF_ERROR(sync_->Record(view.stream).status());
  return view.writer.data() != nullptr ? SubmitWrite(view.stream, view.writer.data(), *view.model)
                                       : SubmitRead(view.stream, view.reader.data(), *view.model);
}

absl::Status Interpreter::CloseView(const Step& step) {
  views_[step.other % views_.size()] = {};
  return absl::OkStatus();
}

// The host's use goes on after its view has closed, as a file's read or write does.
absl::Status Interpreter::StartFileIo(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Item item, ItemIn(step.slot, step));
  if (!disk_) {
    TG_ASSIGN_OR_RETURN(disk_, sync_->NewHostTimeline("disk"));
  }
  const bool forbidden = Forbidden(item, Stream(), true);
  absl::StatusOr<WriteView> view = item.buffer().WriteOnHost();
  TG_RETURN_IF_ERROR(Expect(forbidden, view.status()));
  TG_ASSIGN_OR_RETURN(const Point point, sync_->Issue(*disk_));
  const std::byte value = NewValue();
  file_io_.push_back({point, [this, bytes = view->bytes(), before = *item.model, value] {
                        Compare(bytes.data(), before);
                        std::ranges::fill(bytes, value);
                      }});
  std::ranges::fill(*item.model, value);
  view->CloseAt(point);
  return absl::OkStatus();
}

absl::Status Interpreter::FinishFileIo(const Step& step) {
  if (file_io_.empty()) return absl::OkStatus();
  std::swap(file_io_[step.variant % file_io_.size()], file_io_.back());
  const FileIo io = std::move(file_io_.back());
  file_io_.pop_back();
  io.touch();
  return sync_->Complete(io.point);
}

}  // namespace tidegate::test
