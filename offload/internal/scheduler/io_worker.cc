#include "tidegate/offload/internal/scheduler/io_worker.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"
#include "tidegate/io/streaming_copy.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kPage = File::kDirectAlignment;
constexpr Bytes kLargestPiece = 4_MiB;
constexpr size_t kQueueDepth = 8;
// A unit spans a few shards at most, and a process may have as few as 256 descriptors.
constexpr size_t kMostOpenFiles = 16;

}  // namespace

// A transfer that has begun. Its pieces share it, and the last to end completes the point.
class IoWorker::Job {
 public:
  Job(IoWorker& worker, std::shared_ptr<Transfer> transfer)
      : worker_(worker), transfer_(std::move(transfer)) {}
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  ~Job() {
    if (touched_) Notify(Notice::What::kEnd);
    // After kAborted, the work that it followed or its own copy may still be running.
    if (absl::IsAborted(transfer_->status)) {
      worker_.sync_.Fail(worker_.timeline_, transfer_->status).IgnoreError();
    } else {
      if (touched_) Annotate();
      worker_.sync_.Complete(transfer_->done).IgnoreError();
    }
    if (!touched_) return;
    const MutexLock lock(worker_.mu_);
    if (--worker_.in_flight_ == 0) worker_.changed_.notify_one();
  }

  const Transfer& transfer() const { return *transfer_; }

  void Begin() {
    touched_ = true;
    {
      const MutexLock lock(worker_.mu_);
      ++worker_.in_flight_;
    }
    Notify(Notice::What::kBegin);
    Annotate();
  }

  void Note(const absl::Status& status) {
    const MutexLock lock(mu_);
    if (transfer_->status.ok() || absl::IsAborted(status)) transfer_->status = status;
  }

 private:
  void Notify(Notice::What what) const {
    Backend& backend = worker_.sync_.backend();
    if (!backend.wants_annotations()) return;
    backend.Notify({.what = what,
                    .label = absl::StrCat(worker_.to_home_ ? "store " : "load ", transfer_->label),
                    .address = transfer_->memory.data(),
                    .size = Bytes(transfer_->memory.size())});
  }

  void Annotate() const {
    if (!transfer_->accessible) return;  // The backend sees the copies.
    worker_.sync_.backend().Annotate(
        {worker_.to_home_ ? Annotation::What::kRead : Annotation::What::kWrite,
         transfer_->memory.data(), Bytes(transfer_->memory.size()), std::nullopt, transfer_->label,
         std::source_location::current()});
  }

  IoWorker& worker_;
  const std::shared_ptr<Transfer> transfer_;
  bool touched_ = false;
  // Pieces can end on several threads at once.
  Mutex mu_;
};

IoWorker::~IoWorker() {
  {
    const MutexLock lock(mu_);
    stopping_ = true;
    changed_.notify_one();
  }
  if (thread_.joinable()) thread_.join();
  io_.reset();
  sync_.Retire(timeline_).IgnoreError();
  sync_.Retire(stream_).IgnoreError();
}

absl::Status IoWorker::SetUp(bool needs_stream) {
  const char* const name = to_home_ ? "transfers home" : "transfers from home";
  if (needs_stream && stream_ == Stream()) {
    TG_ASSIGN_OR_RETURN(stream_, sync_.NewStream(name, device_));
  }
  if (thread_.joinable()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(timeline_, sync_.NewHostTimeline(name));
  absl::StatusOr<std::thread> thread =
      StartThread(to_home_ ? "tidegate-store" : "tidegate-load", [this] { Work(); });
  if (!thread.ok()) sync_.Retire(timeline_).IgnoreError();
  TG_ASSIGN_OR_RETURN(thread_, std::move(thread));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Transfer>> IoWorker::Start(Transfer transfer) {
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(SetUp(!transfer.accessible));
  TG_ASSIGN_OR_RETURN(transfer.done, sync_.Issue(timeline_));
  changed_.notify_one();
  return waiting_.emplace_back(std::make_shared<Transfer>(std::move(transfer)));
}

void IoWorker::Work() {
  while (true) {
    MutexLock lock(mu_);
    while (!stopping_ && waiting_.empty()) mu_.Wait(changed_);
    if (waiting_.empty()) return;
    const auto job = std::make_shared<Job>(*this, std::move(waiting_.front()));
    waiting_.pop_front();
    lock.Unlock();
    job->Note(Dispatch(job));
  }
}

absl::Status IoWorker::AwaitTurn(const Fence& after) {
  // Giving up here reuses no memory early: the device copy's fence has the points of `after` too.
  while (!stopping_) {
    // A host wait polls eagerly. While the disk has work that would only take a core from compute.
    const bool complete = sync_.Query(after).value_or(true);
    if (const MutexLock lock(mu_); !complete && in_flight_ > 0) {
      mu_.WaitFor(changed_, Clock::Monotonic(), absl::Milliseconds(1));
      continue;
    }
    absl::Status waited = sync_.HostWait(after, absl::Milliseconds(100));
    if (!absl::IsDeadlineExceeded(waited)) return waited;
  }
  return absl::CancelledError("the offloader was destroyed first");
}

absl::Status IoWorker::Dispatch(const std::shared_ptr<Job>& job) {
  const Transfer& transfer = job->transfer();
  TG_RETURN_IF_ERROR(AwaitTurn(transfer.after));
  for (const auto& source : transfer.sources) TG_RETURN_IF_ERROR(source->status);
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
    Bytes piece = SubmitInPlace(job, file, at);
    if (piece == Bytes()) {
      TG_ASSIGN_OR_RETURN(piece, SubmitStaged(job, file, at));
    }
    at += piece;
  }
  return absl::OkStatus();
}

Bytes IoWorker::SubmitInPlace(const std::shared_ptr<Job>& job, const std::shared_ptr<File>& file,
                              Bytes at) {
  const Transfer& transfer = job->transfer();
  const auto address = reinterpret_cast<uintptr_t>(transfer.memory.data() + at.count());
  const uint64_t offset = transfer.home.offset + at.count();
  if (!transfer.accessible || (offset - address) % kPage.count() != 0) return {};

  // The request is widened to whole pages where that harms neither the memory nor the home.
  const auto block = reinterpret_cast<uintptr_t>(transfer.block.data());
  const Bytes head = Bytes(offset) % kPage;
  if (head > Bytes() && (to_home_ || block == 0 || address - head.count() < block)) return {};
  const Bytes reach = head + Bytes(transfer.memory.size()) - at;
  const bool widen =
      (!to_home_ || transfer.owns_last_page) &&
      address - head.count() + RoundUp(reach, kPage).count() <= block + transfer.block.size();
  const Bytes pages =
      std::min(widen ? RoundUp(reach, kPage) : RoundDown(reach, kPage), kLargestPiece);
  if (pages == Bytes()) return {};
  io_->Submit({file,
               offset - head.count(),
               {transfer.memory.data() + at.count() - head.count(), pages.count()},
               to_home_,
               [job](const absl::Status& status) { job->Note(status); }});
  return std::min(pages, reach) - head;
}

absl::StatusOr<Bytes> IoWorker::SubmitStaged(const std::shared_ptr<Job>& job,
                                             const std::shared_ptr<File>& file, Bytes at) {
  const Transfer& transfer = job->transfer();
  std::byte* const memory = transfer.memory.data() + at.count();
  const uint64_t offset = transfer.home.offset + at.count();
  const Bytes left = Bytes(transfer.memory.size()) - at;
  const Bytes head = Bytes(offset) % kPage;
  TG_ASSIGN_OR_RETURN(std::byte* const buffer, staging_.Take());
  const auto end = [this, job, buffer](const absl::Status& status) {
    job->Note(status);
    staging_.Put(buffer);
  };

  if (!to_home_) {
    const Bytes size = std::min(left, staging_.buffer_size() - head);
    io_->Submit({file,
                 offset - head.count(),
                 {buffer, RoundUp(head + size, kPage).count()},
                 false,
                 [=, this](const absl::Status& read) {
                   const bool accessible = job->transfer().accessible;
                   end(read.ok() ? CopyNow(memory, buffer + head.count(), size, accessible) : read);
                 }});
    return size;
  }

  // Bytes in a page that is shared with other contents go in a request of their own, which passes
  // through the page cache.
  const bool pad = head == Bytes() && transfer.owns_last_page;
  Bytes size = std::min(left, head > Bytes() ? kPage - head : staging_.buffer_size());
  if (!pad && size > kPage) size = RoundDown(size, kPage);
  if (absl::Status copied = CopyNow(buffer, memory, size, transfer.accessible); !copied.ok()) {
    end(copied);
    return copied;
  }
  const std::span<std::byte> bytes(buffer, (pad ? RoundUp(size, kPage) : size).count());
  std::ranges::fill(bytes.subspan(size.count()), std::byte{0});
  io_->Submit({file, offset, bytes, true, end});
  return size;
}

absl::Status IoWorker::CopyNow(void* to, const void* from, Bytes size, bool accessible) {
  if (accessible) {
    StreamingCopy(static_cast<std::byte*>(to), {static_cast<const std::byte*>(from), size.count()});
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

absl::StatusOr<std::shared_ptr<File>> IoWorker::FileOf(const Home& home) {
  if (home.spill != nullptr) return home.spill;
  if (const auto open = open_files_.find(home.checkpoint); open != open_files_.end())
    return open->second;
  if (open_files_.size() == kMostOpenFiles) open_files_.clear();
  TG_ASSIGN_OR_RETURN(std::shared_ptr<File> file, File::Reopen(*home.checkpoint));
  return open_files_[home.checkpoint] = std::move(file);
}

}  // namespace tidegate::internal
