#include "tidegate/offload/internal/mover.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kPage = File::kDirectAlignment;
constexpr Bytes kLargestPiece = 4_MiB;
constexpr size_t kQueueDepth = 4;
// A unit spans a few shards at most, and a process may have as few as 256 descriptors.
constexpr size_t kMostOpenFiles = 16;

}  // namespace

// A transfer that has begun. Its pieces share it, and the last to end completes the point.
class Mover::Job {
 public:
  Job(const Mover& mover, std::shared_ptr<Transfer> transfer)
      : mover_(mover), transfer_(std::move(transfer)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  ~Job() {
    if (touched_) Notify(Notice::What::kEnd);
    // The work that it followed, or its own copy, may still be running.
    if (absl::IsAborted(transfer_->status)) {
      mover_.sync_.Fail(mover_.timeline_, transfer_->status).IgnoreError();
    } else {
      if (touched_) Annotate();
      mover_.sync_.Complete(transfer_->done).IgnoreError();
    }
  }

  const Transfer& transfer() const { return *transfer_; }

  void Begin() {
    touched_ = true;
    Notify(Notice::What::kBegin);
    Annotate();
  }

  void Note(const absl::Status& status) {
    const std::scoped_lock lock(mu_);
    if (transfer_->status.ok() || absl::IsAborted(status)) transfer_->status = status;
  }

 private:
  void Notify(Notice::What what) const {
    Backend& backend = mover_.sync_.backend();
    if (!backend.wants_annotations()) return;
    backend.Notify({.what = what,
                    .label = absl::StrCat(mover_.to_home_ ? "store " : "load ", transfer_->label),
                    .address = transfer_->memory.data(),
                    .size = Bytes(transfer_->memory.size())});
  }

  void Annotate() const {
    if (!transfer_->accessible) return;  // The backend sees the copies.
    mover_.sync_.backend().Annotate(
        {mover_.to_home_ ? Annotation::What::kRead : Annotation::What::kWrite,
         transfer_->memory.data(), Bytes(transfer_->memory.size()), std::nullopt, transfer_->label,
         std::source_location::current()});
  }

  const Mover& mover_;
  const std::shared_ptr<Transfer> transfer_;
  bool touched_ = false;
  std::mutex mu_;
};

Mover::~Mover() {
  {
    const std::scoped_lock lock(mu_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
  io_.reset();
  sync_.Retire(timeline_).IgnoreError();
  sync_.Retire(stream_).IgnoreError();
}

absl::Status Mover::SetUp(bool needs_stream) {
  const char* const name = to_home_ ? "transfers home" : "transfers from home";
  if (needs_stream && stream_ == Stream()) {
    TG_ASSIGN_OR_RETURN(stream_, sync_.NewStream(name, device_));
  }
  if (thread_.joinable()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(timeline_, sync_.NewHostTimeline(name));
  thread_ = std::thread([this] { Work(); });
  pthread_setname_np(thread_.native_handle(), to_home_ ? "tidegate-store" : "tidegate-load");
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Transfer>> Mover::Start(Transfer transfer) {
  TG_RETURN_IF_ERROR(SetUp(!transfer.accessible));
  TG_ASSIGN_OR_RETURN(transfer.done, sync_.Issue(timeline_));
  const std::scoped_lock lock(mu_);
  changed_.notify_one();
  return waiting_.emplace_back(std::make_shared<Transfer>(std::move(transfer)));
}

void Mover::Work() {
  while (true) {
    std::unique_lock lock(mu_);
    changed_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    const auto job = std::make_shared<Job>(*this, std::move(waiting_.front()));
    waiting_.pop_front();
    lock.unlock();
    job->Note(Dispatch(job));
  }
}

absl::Status Mover::Dispatch(const std::shared_ptr<Job>& job) {
  const Transfer& transfer = job->transfer();
  // Its memory's fence still has the points of `after`, so giving up here reuses nothing early.
  absl::Status waited;
  do {
    if (stopping_) return absl::CancelledError("the offloader was destroyed first");
    waited = sync_.HostWait(transfer.after, absl::Milliseconds(100));
  } while (absl::IsDeadlineExceeded(waited));
  TG_RETURN_IF_ERROR(waited);
  if (transfer.source != nullptr) TG_RETURN_IF_ERROR(transfer.source->status);
  job->Begin();

  const Bytes size(transfer.memory.size());
  if (std::byte* const home = transfer.home.memory) {
    return to_home_ ? CopyNow(home, transfer.memory.data(), size, transfer.accessible)
                    : CopyNow(transfer.memory.data(), home, size, transfer.accessible);
  }
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, FileOf(transfer.home));
  if (io_ == nullptr) {
    TG_ASSIGN_OR_RETURN(io_, IoQueue::Create(kQueueDepth));
  }
  for (Bytes at; at < size;) {
    TG_ASSIGN_OR_RETURN(const Bytes piece, SubmitPiece(job, file, at));
    at += piece;
  }
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Mover::SubmitPiece(const std::shared_ptr<Job>& job,
                                         const std::shared_ptr<File>& file, Bytes at) {
  const Transfer& transfer = job->transfer();
  std::byte* const memory = transfer.memory.data() + at.count();
  const uint64_t offset = transfer.home.offset + at.count();
  const Bytes left = Bytes(transfer.memory.size()) - at;

  const bool aligned = (offset | reinterpret_cast<uintptr_t>(memory)) % kPage.count() == 0;
  if (transfer.accessible && aligned && left >= kPage) {
    const Bytes size = std::min(RoundDown(left, kPage), kLargestPiece);
    io_->Submit({file, offset, {memory, size.count()}, to_home_, [job](const absl::Status& status) {
                   job->Note(status);
                 }});
    return size;
  }

  // Homes that are written start on a page and own their last, so only reads have a head.
  const Bytes head = Bytes(offset) % kPage;
  const Bytes size = std::min(left, staging_.buffer_size() - head);
  TG_ASSIGN_OR_RETURN(std::byte* const buffer, staging_.Take());
  const std::span<std::byte> pages(buffer, RoundUp(head + size, kPage).count());
  const auto end = [this, job, buffer](const absl::Status& status) {
    job->Note(status);
    staging_.Put(buffer);
  };
  if (!to_home_) {
    io_->Submit({file, offset - head.count(), pages, false, [=, this](const absl::Status& read) {
                   const bool accessible = job->transfer().accessible;
                   end(read.ok() ? CopyNow(memory, buffer + head.count(), size, accessible) : read);
                 }});
  } else if (absl::Status copied = CopyNow(buffer, memory, size, transfer.accessible);
             copied.ok()) {
    std::ranges::fill(pages.subspan(size.count()), std::byte{0});
    io_->Submit({file, offset, pages, true, end});
  } else {
    end(copied);
    return copied;
  }
  return size;
}

absl::Status Mover::CopyNow(void* to, const void* from, Bytes size, bool accessible) {
  if (accessible) {
    std::memcpy(to, from, size.count());
    return absl::OkStatus();
  }
  TG_RETURN_IF_ERROR(sync_.Check(stream_));
  TG_RETURN_IF_ERROR(sync_.backend().Copy(stream_.handle(), to, from, size));
  const Point copied = sync_.Mark(stream_);
  // A record that failed is worth another try. If the copy's end stays unknown, nothing that it
  // touches may be reused.
  absl::Status status;
  for (int tries = 0; tries < 3; ++tries) {
    status = sync_.HostWait(copied);
    if (status.ok()) return status;
  }
  return absl::AbortedError(status.message());
}

absl::StatusOr<std::shared_ptr<File>> Mover::FileOf(const Home& home) {
  if (home.spill != nullptr) return home.spill;
  if (const auto open = open_files_.find(home.checkpoint); open != open_files_.end())
    return open->second;
  if (open_files_.size() == kMostOpenFiles) open_files_.clear();
  TG_ASSIGN_OR_RETURN(std::shared_ptr<File> file, File::Reopen(*home.checkpoint));
  return open_files_[home.checkpoint] = std::move(file);
}

}  // namespace tidegate::internal
