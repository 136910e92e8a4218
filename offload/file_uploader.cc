#include "tidegate/offload/file_uploader.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/copy.h"

namespace tidegate {
namespace {

// A layer spans a few shards at most, and a process may have as few as 256 descriptors.
constexpr size_t kMaxOpenFiles = 16;

}  // namespace

absl::StatusOr<std::unique_ptr<FileUploader>> FileUploader::Create(Runtime& runtime,
                                                                   const UploaderOptions& options) {
  if (options.buffers < 2 || options.buffer_size == 0_B ||
      options.buffer_size % File::kDirectAlignment != 0_B) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot stage files in ", options.buffers, " buffers of ", options.buffer_size,
                     ": use two or more, each a multiple of ", File::kDirectAlignment));
  }
  TG_ASSIGN_OR_RETURN(const HostTimeline timeline, runtime.sync().NewHostTimeline("file reads"));
  auto uploader = std::make_unique<FileUploader>(Private{}, runtime.shared_sync(), timeline);

  // The arena pads each buffer to align it. Without room for that, it would pin a second chunk.
  const Bytes padded = options.buffer_size + File::kDirectAlignment;
  TG_RETURN_IF_ERROR(runtime.arena().Reserve(padded * options.buffers));
  uploader->ring_.resize(options.buffers);
  for (Slot& slot : uploader->ring_) {
    TG_ASSIGN_OR_RETURN(slot.buffer, HostBuffer::Allocate(runtime.arena(), options.buffer_size,
                                                          "file staging", File::kDirectAlignment));
  }
  TG_ASSIGN_OR_RETURN(uploader->io_, IoQueue::Create(options.buffers / 2));
  return uploader;
}

FileUploader::FileUploader(Private, std::shared_ptr<SyncManager> sync, HostTimeline timeline)
    : sync_(std::move(sync)), timeline_(timeline) {}

FileUploader::~FileUploader() { sync_->Retire(timeline_).IgnoreError(); }

absl::Status FileUploader::Expect(const FileRange& range) {
  if (!range.file) return absl::InvalidArgumentError("the range to upload names no file");
  const Bytes size = range.file->size;
  if (range.length > size || Bytes(range.offset) > size - range.length) {
    return absl::InvalidArgumentError(absl::StrCat(range.file->path, ": cannot read ",
                                                   range.length.count(), " bytes at byte ",
                                                   range.offset, ": it ends at ", size.count()));
  }
  if (range.length == 0_B) return absl::OkStatus();
  expected_ += range.length;
  if (!unread_.empty() && unread_.back().file == range.file &&
      unread_.back().offset + unread_.back().length.count() == range.offset) {
    unread_.back().length += range.length;
  } else {
    unread_.push_back(range);
  }
  return absl::OkStatus();
}

absl::Status FileUploader::Upload(const Buffer& to, Bytes offset, Bytes size,
                                  const Stream& stream) {
  if (failure_.ok()) failure_ = CopyOut(to, offset, size, stream);
  return failure_;
}

absl::Status FileUploader::CopyOut(const Buffer& to, Bytes offset, Bytes size,
                                   const Stream& stream) {
  if (size > expected_) {
    return absl::FailedPreconditionError(absl::StrCat("cannot upload ", size, ": only ", expected_,
                                                      " is expected. Call Expect() first."));
  }
  expected_ -= size;
  TG_RETURN_IF_ERROR(ReadAhead());
  while (size > 0_B) {
    Slot& slot = ring_[emptied_ % ring_.size()];
    TG_RETURN_IF_ERROR(sync_->HostWait(slot.read));
    TG_RETURN_IF_ERROR(slot.status);
    bypassed_cache_ = bypassed_cache_ && slot.file->bypasses_cache();

    const Bytes piece = std::min(size, slot.end - slot.begin);
    TG_RETURN_IF_ERROR(Copy(to, slot.buffer, stream,
                            {.to_offset = offset, .from_offset = slot.begin, .size = piece}));
    offset += piece;
    size -= piece;
    slot.begin += piece;
    if (slot.begin == slot.end) ++emptied_;
    TG_RETURN_IF_ERROR(ReadAhead());
  }
  return absl::OkStatus();
}

absl::Status FileUploader::ReadAhead() {
  // The slot that was just emptied is left alone, since refilling it would wait for its copy.
  while (!unread_.empty() && started_ - emptied_ < ring_.size() - 1) {
    TG_RETURN_IF_ERROR(StartRead(ring_[started_ % ring_.size()]));
    ++started_;
  }
  return absl::OkStatus();
}

absl::Status FileUploader::StartRead(Slot& slot) {
  FileRange& range = unread_.front();
  TG_ASSIGN_OR_RETURN(slot.file, OpenCached(range.file));
  TG_ASSIGN_OR_RETURN(WriteView view, slot.buffer.WriteOnHost());
  TG_ASSIGN_OR_RETURN(slot.read, sync_->Issue(timeline_));

  slot.begin = Bytes(range.offset) % File::kDirectAlignment;
  slot.end = std::min(slot.begin + range.length, view.size());
  IoQueue::Request read{
      .file = slot.file,
      .offset = range.offset - slot.begin.count(),
      .buffer = view.bytes().first(RoundUp(slot.end, File::kDirectAlignment).count()),
      .done =
          [this, &slot](absl::Status status) {
            slot.status = std::move(status);
            // It is refused only for a point that was never issued.
            sync_->Complete(slot.read).IgnoreError();
          },
  };
  view.CloseAt(slot.read);
  io_->Submit(std::move(read));

  range.offset += (slot.end - slot.begin).count();
  range.length -= slot.end - slot.begin;
  if (range.length == 0_B) unread_.pop_front();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<File>> FileUploader::OpenCached(
    const std::shared_ptr<const FileInfo>& info) {
  if (const auto open = open_files_.find(info); open != open_files_.end()) return open->second;
  if (open_files_.size() == kMaxOpenFiles) open_files_.clear();
  TG_ASSIGN_OR_RETURN(std::shared_ptr<File> file, File::Reopen(*info));
  return open_files_[info] = std::move(file);
}

}  // namespace tidegate
