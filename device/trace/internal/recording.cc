#include "tidegate/device/trace/internal/recording.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"

namespace tidegate::internal::trace {
namespace {

constexpr size_t kLongestText = 1024;
// Roughly the bytes that a record takes in the hash tables, besides its own size.
constexpr size_t kOverhead = 48;

int64_t ThisThread() { return syscall(SYS_gettid); }

}  // namespace

std::shared_ptr<Recording> Recording::Create(Bytes limit) {
  return {std::make_unique<Recording>(limit).release(), [](Recording* last) {
            std::unique_ptr<Recording> owned(last);
            // In the child of a fork, a thread of the parent may have left the records half
            // changed.
            if (!owned->process_.valid()) Leak(std::move(owned));
          }};
}

Recording::Recording(Bytes limit)
    // The cap keeps ids within their 32 bits.
    : limit_(std::min(limit, 64_GiB)),
      origin_(absl::Now() - absl::UnixEpoch()),
      clock_at_origin_(Clock::Monotonic().Now()) {}

Nanoseconds Recording::Now() const {
  return absl::ToInt64Nanoseconds(Clock::Monotonic().Now() - clock_at_origin_);
}

void Recording::NameStream(StreamKey stream, std::string_view name) {
  if (!process_.valid()) return;
  const MutexLock lock(mu_);
  if (!ReachedLimit()) streams_[stream] = NewTrack(name, stream.handle.device);
}

void Recording::ForgetStream(StreamKey stream) {
  if (!process_.valid()) return;
  const MutexLock lock(mu_);
  if (!ReachedLimit()) streams_.erase(stream);
}

Entry* Recording::AddWork(StreamKey stream, Span::Kind kind, std::string_view label, Bytes size,
                          const void* to, const void* from) {
  if (!process_.valid()) return nullptr;
  const MutexLock lock(mu_);
  if (ReachedLimit()) return nullptr;
  const MemoryEvent* block = nullptr;
  for (const MemoryEvent* const side : {memory_.Find(to), memory_.Find(from)}) {
    if (side == nullptr || side->label.empty()) continue;
    if (block == nullptr || (side->device && !block->device)) block = side;
  }
  return Add(
      {.kind = kind,
       .track = TrackOf(stream),
       .label = block == nullptr ? Intern(label) : Intern(absl::StrCat(label, " ", block->label)),
       .size = size});
}

Entry* Recording::AddWait(StreamKey stream, EventKey event) {
  if (!process_.valid()) return nullptr;
  const MutexLock lock(mu_);
  if (ReachedLimit()) return nullptr;
  const auto record = records_.find(event);
  if (record == records_.end()) return nullptr;
  const Track source = tracks_[entries_[record->second].span.track];
  return Add({.kind = Span::Kind::kWait,
              .track = TrackOf(stream),
              .cause = record->second,
              .label = Intern(absl::StrCat("wait for ", source.name))});
}

void Recording::SetRecord(EventKey event, const Entry* record) {
  if (!process_.valid()) return;
  const MutexLock lock(mu_);
  if (ReachedLimit()) return;
  if (record == nullptr) {
    records_.erase(event);
  } else {
    records_[event] = record->id;
  }
}

Entry* Recording::Open(const void* backend, const Notice& notice) {
  if (!process_.valid()) return nullptr;
  const MutexLock lock(mu_);
  if (ReachedLimit()) return nullptr;
  Entry* const entry =
      Add({.kind = notice.size > 0_B ? Span::Kind::kCopy : Span::Kind::kLabel,
           .track = notice.stream ? TrackOf({backend, *notice.stream}) : TrackOfThisThread(),
           .label = Intern(notice.label),
           .size = notice.size});
  return open_[entry->span.label].emplace_back(entry);
}

Entry* Recording::Close(const void* backend, const Notice& notice) {
  if (!process_.valid()) return nullptr;
  const MutexLock lock(mu_);  // A span that has begun may end even after the limit.
  const auto open = open_.find(notice.label.substr(0, kLongestText));
  if (open == open_.end()) return nullptr;
  std::vector<Entry*>& entries = open->second;
  const auto is_here = [&](const Entry* entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    const auto names = [&](const auto& tracks, const auto& key) {
      const auto track = tracks.find(key);
      return track != tracks.end() && track->second == entry->span.track;
    };
    return notice.stream ? names(streams_, StreamKey{backend, *notice.stream})
                         : names(threads_, ThisThread());
  };
  auto found = std::find_if(entries.rbegin(), entries.rend(), is_here);
  // A file transfer may begin on one host thread and end on another.
  if (found == entries.rend() && !notice.stream) {
    found = std::find_if(entries.rbegin(), entries.rend(),
                         [this](const Entry* entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
                           return !tracks_[entry->span.track].device;
                         });
  }
  if (found == entries.rend()) return nullptr;
  Entry* const entry = *found;
  entries.erase(std::next(found).base());
  if (entries.empty()) open_.erase(open);

  if (notice.size > 0_B) {
    last_transfer_to_[notice.address] = entry->id;
  } else if (const auto transfer = last_transfer_to_.find(notice.address);
             transfer != last_transfer_to_.end()) {
    entry->span.cause = transfer->second;
    entry->span.kind = Span::Kind::kWait;
  }
  return entry;
}

void Recording::AddMemory(MemoryEvent event, std::optional<StreamKey> stream) {
  if (event.size == 0_B) return;
  if (!process_.valid()) return;
  const MutexLock lock(mu_);
  if (ReachedLimit()) return;
  event.time = origin_ + absl::Nanoseconds(Now());
  event.label = Intern(event.label);
  if (stream) event.stream = TrackOf(*stream) + 1;
  memory_.Add(event);
}

void Recording::Classify(const void* address, std::string_view kind) {
  if (!process_.valid()) return;
  const MutexLock lock(mu_);
  if (!ReachedLimit()) memory_.Classify(address, Intern(kind));
}

absl::StatusOr<History> Recording::Read() const {
  TG_RETURN_IF_ERROR(process_.Check());
  const MutexLock lock(mu_);
  History history = {.origin = origin_,
                     .stopped = stopped_,
                     .tracks = tracks_,
                     .memory = {memory_.events().begin(), memory_.events().end()}};
  history.spans.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    Span& span = history.spans.emplace_back(entry.span);
    if (entry.cancelled) continue;
    span.end = entry.end;  // Read first, so that a span with an end also has a beginning.
    span.begin = entry.begin;
    span.untimed = entry.untimed;
  }
  history.now = Now();
  return history;
}

bool Recording::ReachedLimit() {
  const Bytes used =
      text_size_ + Bytes((tracks_.size() * (sizeof(Track) + kOverhead)) +
                         (entries_.size() * (sizeof(Entry) + kOverhead)) +
                         (memory_.events().size() * (sizeof(MemoryEvent) + kOverhead)));
  if (!stopped_ && used >= limit_) stopped_ = absl::Nanoseconds(Now());
  return stopped_.has_value();
}

std::string_view Recording::Intern(std::string_view text) {
  const auto [kept, is_new] = texts_.emplace(text.substr(0, kLongestText));
  if (is_new) text_size_ += Bytes(sizeof(std::string) + kept->size() + kOverhead);
  return *kept;
}

TrackId Recording::TrackOf(StreamKey stream) {
  const auto [track, is_new] = streams_.try_emplace(stream);
  if (is_new) {
    track->second = NewTrack(
        absl::StrFormat("imported stream %#x", reinterpret_cast<uintptr_t>(stream.handle.native)),
        stream.handle.device);
  }
  return track->second;
}

TrackId Recording::TrackOfThisThread() {
  const auto [track, is_new] = threads_.try_emplace(ThisThread());
  if (is_new) {
    std::array<char, 16> name{};
    pthread_getname_np(pthread_self(), name.data(), name.size());
    track->second = NewTrack(track->first == getpid() ? "main thread" : name.data(), std::nullopt);
  }
  return track->second;
}

TrackId Recording::NewTrack(std::string_view name, std::optional<int> device) {
  tracks_.push_back({Intern(name), device});
  return static_cast<TrackId>(tracks_.size() - 1);
}

Entry* Recording::Add(const Span& span) {
  return &entries_.emplace_back(static_cast<SpanId>(entries_.size()), span);
}

}  // namespace tidegate::internal::trace
