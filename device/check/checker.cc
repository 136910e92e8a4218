// Feeds a backend's calls to Order (happens-before) and Shadow (the history of each byte). The lock
// is never held across a call of the inner backend, which may block or run queued work.

#include "tidegate/device/check/checker.h"

#include <atomic>
#include <cstdio>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/status.h"
#include "tidegate/device/check/internal/explain.h"
#include "tidegate/device/check/internal/order.h"
#include "tidegate/device/check/internal/shadow.h"
#include "tidegate/device/check/internal/streams.h"

namespace tidegate {
namespace {

using internal::check::Actor;
using internal::check::kHost;
using internal::check::VectorClock;
using What = Annotation::What;

class CheckerImpl final : public Checker {
 public:
  CheckerImpl(std::shared_ptr<Backend> inner, CheckOptions options)
      : Checker(std::move(inner)), options_(std::move(options)) {}

  uint64_t races() const override { return races_; }
  uint64_t tracked() const override {
    const internal::MutexLock lock(mu_);
    return order_.size() + streams_.size() + events_.size() + shadow_.size();
  }

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    TG_ASSIGN_OR_RETURN(const StreamHandle stream, Checker::CreateStream(device, name));
    const internal::MutexLock lock(mu_);
    streams_.AddOwn(stream, name);
    return stream;
  }

  absl::Status DestroyStream(StreamHandle stream) override {
    const std::optional<Actor> actor =
        Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return streams_.FindOwn(stream); });
    TG_RETURN_IF_ERROR(Checker::DestroyStream(stream));
    if (actor)
      Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { streams_.RemoveOwn(stream, *actor); });
    return absl::OkStatus();
  }

  // Importing a stream calls this, which is how the checker notices that a handle now names a new
  // stream.
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    TG_ASSIGN_OR_RETURN(const StreamInfo info, Checker::DescribeStream(stream));
    Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { streams_.Identify(stream, info); });
    return info;
  }

  absl::Status DestroyEvent(EventHandle event) override {
    // The event is forgotten first, because another thread may be given the same handle as soon as
    // it is destroyed.
    auto node =
        Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return events_.extract(event.native); });
    absl::Status status = Checker::DestroyEvent(event);
    if (!status.ok())
      Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { events_.insert(std::move(node)); });
    return status;
  }

  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    // The clock is read first, because work that other threads submit during the call may land
    // after the event.
    TG_ASSIGN_OR_RETURN(VectorClock clock, Capture(stream));
    TG_RETURN_IF_ERROR(Checker::RecordEvent(event, stream));
    Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { events_[event.native] = std::move(clock); });
    return absl::OkStatus();
  }

  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    TG_ASSIGN_OR_RETURN(const bool complete, Checker::QueryEvent(event));
    if (!complete) return false;
    const internal::MutexLock lock(mu_);
    if (const auto node = events_.extract(event.native)) order_.Complete(node.mapped());
    return true;
  }

  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    TG_ASSIGN_OR_RETURN(const Name name, NameOf(stream));
    TG_RETURN_IF_ERROR(Checker::WaitEvent(stream, event));
    const internal::MutexLock lock(mu_);
    const auto recorded = events_.find(event.native);
    if (recorded != events_.end()) order_.Follow(ActorOf(name), recorded->second);
    return absl::OkStatus();
  }

  absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) override {
    TG_ASSIGN_OR_RETURN(VectorClock clock, Capture(from));
    TG_ASSIGN_OR_RETURN(const Name name, NameOf(to));
    TG_RETURN_IF_ERROR(Checker::Link(from, via, to));
    const internal::MutexLock lock(mu_);
    order_.Follow(ActorOf(name), clock);
    events_[via.native] = std::move(clock);
    return absl::OkStatus();
  }

  absl::Status Free(int device, std::byte* address, Bytes size) override {
    Release(address, size);
    return Checker::Free(device, address, size);
  }

  absl::Status Unreserve(int device, std::byte* address, Bytes size) override {
    Release(address, size);
    return Checker::Unreserve(device, address, size);
  }

  absl::Status Map(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(Checker::Map(device, address, size));
    Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      shadow_.Forget({What::kAllocate, address, size});
    });
    return absl::OkStatus();
  }

  absl::Status MapExtent(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(Checker::MapExtent(device, address, size));
    Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      shadow_.Forget({What::kAllocate, address, size});
    });
    return absl::OkStatus();
  }

  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    CheckComplete(address, size);
    TG_RETURN_IF_ERROR(Checker::Unmap(device, address, size));
    if (size > 0_B)
      Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        shadow_.MarkUnmapped({What::kRelease, address, size});
      });
    return absl::OkStatus();
  }

  absl::Status Unpin(std::byte* address, Bytes size) override {
    CheckComplete(address, size);
    return Checker::Unpin(address, size);
  }

  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    return Submit(stream, {{What::kRead, from, size}, {What::kWrite, to, size}},
                  [&] { return Checker::Copy(stream, to, from, size); });
  }

  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    return Submit(stream, {{What::kWrite, to, size}},
                  [&] { return Checker::Fill(stream, to, value, size); });
  }

  bool wants_annotations() const override { return true; }

  void Annotate(const Annotation& annotation) override {
    if (!process_.valid()) return;
    Checker::Annotate(annotation);
    if (annotation.size == 0_B) return;
    // A free's stream does not matter to the check, and may have been destroyed by now.
    const What what = annotation.what;
    if (!annotation.stream || what == What::kFree || what == What::kBorrow ||
        what == What::kRelease) {
      Report(Locked(
          [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return shadow_.Apply(annotation, kHost); }));
    } else if (const absl::StatusOr<Name> name = NameOf(*annotation.stream); name.ok()) {
      // If the backend does not know the stream, no work was submitted and there is nothing to
      // check.
      Report(Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        return shadow_.Apply(annotation, ActorOf(*name));
      }));
    }
  }

 private:
  const internal::ProcessStamp process_;

  using Name = internal::check::StreamTable::Name;

  // Calls `function` with mu_ held.
  template <typename Function>
  std::invoke_result_t<Function> Locked(Function function) {
    const internal::MutexLock lock(mu_);
    return function();
  }

  absl::StatusOr<Name> NameOf(StreamHandle stream) {
    if (const std::optional<Name> name =
            Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return streams_.Find(stream); }))
      return *name;
    TG_ASSIGN_OR_RETURN(const StreamInfo info, Checker::DescribeStream(stream));
    return Locked(
        [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return streams_.Identify(stream, info); });
  }

  Actor ActorOf(Name name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return streams_.ActorOf(name); }

  absl::StatusOr<VectorClock> Capture(StreamHandle stream) {
    TG_ASSIGN_OR_RETURN(const Name name, NameOf(stream));
    return Locked([&]()
                      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return order_.Capture(ActorOf(name)); });
  }

  absl::Status Submit(StreamHandle stream, std::initializer_list<Annotation> accesses,
                      absl::FunctionRef<absl::Status()> submit) {
    if (accesses.begin()->size == 0_B) return submit();
    TG_ASSIGN_OR_RETURN(const Name name, NameOf(stream));
    // A use after free may crash the process, so it is reported before the work can run.
    for (const Annotation& access : accesses) {
      Report(Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        return shadow_.CheckAlive(access, ActorOf(name));
      }));
    }
    TG_RETURN_IF_ERROR(submit());
    for (const Annotation& access : accesses) {
      Report(Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
        return shadow_.Apply(access, ActorOf(name));
      }));
    }
    return absl::OkStatus();
  }

  void CheckComplete(const std::byte* address, Bytes size) {
    if (size == 0_B) return;
    Report(Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      return shadow_.CheckComplete({What::kRelease, address, size});
    }));
  }

  // Call this before the inner backend frees the range, after which another thread may be given the
  // same addresses.
  void Release(const std::byte* address, Bytes size) {
    CheckComplete(address, size);
    Locked([&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
      shadow_.Forget({What::kRelease, address, size});
    });
  }

  void Report(std::optional<Race> race) {
    if (!race) return;
    ++races_;
    if (!options_.on_race) return;
    internal::check::Explain(*race);
    options_.on_race(*race);
  }

  const CheckOptions options_;
  std::atomic<uint64_t> races_ = 0;

  mutable internal::Mutex mu_;
  internal::check::Order order_ ABSL_GUARDED_BY(mu_);
  internal::check::StreamTable streams_ ABSL_GUARDED_BY(mu_){order_};
  internal::check::Shadow shadow_ ABSL_GUARDED_BY(mu_){order_};
  // The work that each recorded event covers. An entry goes when a query finds its event complete.
  absl::flat_hash_map<void*, VectorClock> events_ ABSL_GUARDED_BY(mu_);
};

}  // namespace

std::shared_ptr<Checker> Checker::Create(std::shared_ptr<Backend> inner, CheckOptions options) {
  return std::make_shared<CheckerImpl>(std::move(inner), std::move(options));
}

void PrintRace(const Race& race) {
  std::fprintf(stderr, "tidegate: race: %s\n", race.message.c_str());
}

void DeclareRead(Backend& backend, std::optional<StreamHandle> stream, const void* address,
                 Bytes size, std::string_view label, std::source_location where) {
  backend.Annotate({What::kRead, address, size, stream, label, where});
}

void DeclareWrite(Backend& backend, std::optional<StreamHandle> stream, const void* address,
                  Bytes size, std::string_view label, std::source_location where) {
  backend.Annotate({What::kWrite, address, size, stream, label, where});
}

}  // namespace tidegate
