// No lock is held across a call of the inner backend, and no call's result depends on the tracing.

#include "tidegate/device/trace/internal/tracing_backend.h"

#include <atomic>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "nvtx3/nvToolsExt.h"
#include "tidegate/device/forwarding_backend.h"

namespace tidegate::internal::trace {
namespace {

using Kind = Span::Kind;
using What = MemoryEvent::What;
using Submit = absl::FunctionRef<absl::Status()>;

class TracingBackend final : public ForwardingBackend {
 public:
  TracingBackend(std::shared_ptr<Backend> inner, std::shared_ptr<Recording> recording)
      : ForwardingBackend(std::move(inner)), recording_(std::move(recording)) {}

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    TG_ASSIGN_OR_RETURN(const StreamHandle stream, ForwardingBackend::CreateStream(device, name));
    recording_->NameStream({this, stream}, name);
    return stream;
  }

  // These two forget the handle first, because another thread may be given the same one as soon as
  // it is destroyed.
  absl::Status DestroyStream(StreamHandle stream) override {
    recording_->ForgetStream({this, stream});
    return ForwardingBackend::DestroyStream(stream);
  }

  absl::Status DestroyEvent(EventHandle event) override {
    recording_->SetRecord({this, event}, nullptr);
    return ForwardingBackend::DestroyEvent(event);
  }

  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    const Entry* const record = NoteRecord(stream);
    TG_RETURN_IF_ERROR(ForwardingBackend::RecordEvent(event, stream));
    recording_->SetRecord({this, event}, record);
    return absl::OkStatus();
  }

  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return Time(stream, recording_->AddWait({this, stream}, {this, event}),
                [&] { return ForwardingBackend::WaitEvent(stream, event); });
  }

  absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) override {
    recording_->SetRecord({this, via}, NoteRecord(from));
    return Time(to, recording_->AddWait({this, to}, {this, via}),
                [&] { return ForwardingBackend::Link(from, via, to); });
  }

  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    TG_ASSIGN_OR_RETURN(std::byte* const address, ForwardingBackend::Allocate(device, size));
    NoteMemory(What::kSegmentAllocated, device, address, size);
    return address;
  }

  absl::Status Free(int device, std::byte* address, Bytes size) override {
    // The free is noted first, because afterwards another thread may be given the same addresses.
    NoteMemory(What::kSegmentFreed, device, address, size);
    absl::Status status = ForwardingBackend::Free(device, address, size);
    if (!status.ok()) NoteMemory(What::kSegmentAllocated, device, address, size);
    return status;
  }

  absl::Status Map(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::Map(device, address, size));
    NoteMemory(What::kMapped, device, address, size);
    return absl::OkStatus();
  }

  absl::Status MapExtent(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::MapExtent(device, address, size));
    NoteMemory(What::kMapped, device, address, size);
    return absl::OkStatus();
  }

  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::Unmap(device, address, size));
    NoteMemory(What::kUnmapped, device, address, size);
    return absl::OkStatus();
  }

  absl::Status Pin(std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::Pin(address, size));
    NoteMemory(What::kSegmentAllocated, std::nullopt, address, size);
    return absl::OkStatus();
  }

  absl::Status Unpin(std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::Unpin(address, size));
    NoteMemory(What::kSegmentFreed, std::nullopt, address, size);
    return absl::OkStatus();
  }

  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    return Time(stream, recording_->AddWork({this, stream}, Kind::kCopy, "copy", size, to, from),
                [&] { return ForwardingBackend::Copy(stream, to, from, size); });
  }

  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    return Time(stream, recording_->AddWork({this, stream}, Kind::kFill, "fill", size, to),
                [&] { return ForwardingBackend::Fill(stream, to, value, size); });
  }

  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    Entry* const entry =
        function ? recording_->AddWork({this, stream}, Kind::kFunction, "host function") : nullptr;
    if (entry == nullptr) return ForwardingBackend::RunOnHost(stream, std::move(function));
    return ForwardingBackend::RunOnHost(
        stream, [recording = recording_, entry, function = std::move(function)]() mutable {
          entry->begin = recording->Now();
          std::move(function)();
          entry->end = recording->Now();
        });
  }

  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override {
    const char* const name = kernel.name == nullptr ? "kernel" : kernel.name;
    return Time(stream, recording_->AddWork({this, stream}, Kind::kKernel, name),
                [&] { return ForwardingBackend::Launch(stream, kernel, grid, parameters); });
  }

  bool wants_annotations() const override { return true; }

  void Notify(const Notice& notice) override {
    if (ForwardingBackend::wants_annotations()) ForwardingBackend::Notify(notice);
    switch (notice.what) {
      case Notice::What::kBegin:
        if (Entry* const entry = recording_->Open(this, notice)) Begin(notice.stream, *entry);
        return;
      case Notice::What::kEnd:
        if (Entry* const entry = recording_->Close(this, notice)) End(notice.stream, *entry);
        return;
      case Notice::What::kAllocated:
        NoteBlock(What::kAllocated, notice);
        return;
      case Notice::What::kFreeRequested:
        NoteBlock(What::kFreeRequested, notice);
        return;
      case Notice::What::kFreeCompleted:
        NoteBlock(What::kFreeCompleted, notice);
        return;
      case Notice::What::kClassified:
        recording_->Classify(notice.address, notice.label);
        return;
    }
  }

 private:
  // Sets `time` when the stream reaches this place. If the stream refuses the host function, as it
  // does during a graph capture, the present time is used and the entry is marked as untimed.
  void Stamp(std::optional<StreamHandle> stream, Entry& entry, std::atomic<Nanoseconds>& time) {
    if (stream) {
      const auto stamp = [recording = recording_, &time] { time = recording->Now(); };
      if (ForwardingBackend::RunOnHost(*stream, stamp).ok()) return;
      entry.untimed = true;
    }
    time = recording_->Now();
  }

  void Begin(std::optional<StreamHandle> stream, Entry& entry) {
    // NVTX does nothing unless a profiler is attached, which then links the range to the work
    // submitted in it.
    entry.nvtx_range = nvtxRangeStartA(std::string(entry.span.label).c_str());
    Stamp(stream, entry, entry.begin);
  }

  void End(std::optional<StreamHandle> stream, Entry& entry) {
    Stamp(stream, entry, entry.end);
    nvtxRangeEnd(entry.nvtx_range);
  }

  absl::Status Time(StreamHandle stream, Entry* entry, Submit submit) {
    if (entry == nullptr) return submit();
    Begin(stream, *entry);
    absl::Status status = submit();
    entry->cancelled = !status.ok();
    End(status.ok() ? std::optional(stream) : std::nullopt, *entry);
    return status;
  }

  // Call this before recording the event, so that the time is set once the event is complete.
  const Entry* NoteRecord(StreamHandle stream) {
    Entry* const entry = recording_->AddWork({this, stream}, Kind::kRecord, "event");
    if (entry != nullptr) Stamp(stream, *entry, entry->end);
    return entry;
  }

  void NoteMemory(What what, std::optional<int> device, const void* address, Bytes size) {
    recording_->AddMemory({what, {}, device, reinterpret_cast<uintptr_t>(address), size});
  }

  void NoteBlock(What what, const Notice& notice) {
    recording_->AddMemory(
        {what,
         {},
         notice.device,
         reinterpret_cast<uintptr_t>(notice.address),
         notice.size,
         0,
         notice.label,
         notice.where},
        notice.stream ? std::optional(StreamKey{this, *notice.stream}) : std::nullopt);
  }

  const std::shared_ptr<Recording> recording_;
};

}  // namespace

std::shared_ptr<Backend> NewTracingBackend(std::shared_ptr<Backend> inner,
                                           std::shared_ptr<Recording> recording) {
  return std::make_shared<TracingBackend>(std::move(inner), std::move(recording));
}

}  // namespace tidegate::internal::trace
