#include "tidegate/embed/internal/table_backend.h"

#include <bit>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/embed/internal/boundary.h"

namespace tidegate::internal {
namespace {

absl::Status Lacks(const char* function) {
  return absl::UnimplementedError(absl::StrCat("the backend has no ", function));
}

// Calls a function of the table by its name.
#define TG_CALL(function, ...) Call(table_.function, #function, __VA_ARGS__)

class Table final : public TableBackend {
 public:
  explicit Table(const tg_backend& table) : table_(table) {}
  Table(const Table&) = delete;
  Table& operator=(const Table&) = delete;
  ~Table() override {
    if (adopted_ && table_.close != nullptr) table_.close(table_.context);
  }

  void Adopt() override { adopted_ = true; }

  int device_count() const override { return std::max(1, static_cast<int>(table_.device_count)); }

  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override {
    if (device < 0 || device >= device_count())
      return absl::InvalidArgumentError(absl::StrCat("the backend has no device ", device));
    constexpr Bytes kMostMemory = 1024 * 1024_GiB;
    tg_device_info info = {sizeof(info), kMostMemory.count(), (2_MiB).count(), 0, device, "custom"};
    if (table_.describe_device != nullptr)
      TG_RETURN_IF_ERROR(TG_CALL(describe_device, device, &info));
    if (!std::has_single_bit(info.granule) || info.granule < 256) {
      return absl::InvalidArgumentError(
          absl::StrCat("the backend's granule is ", info.granule, ", not a power of two from 256"));
    }
    const std::string name(std::data(info.name), strnlen(std::data(info.name), sizeof(info.name)));
    return DeviceInfo{name,
                      name,
                      std::min(Bytes(info.memory), kMostMemory),
                      Bytes(info.granule),
                      false,
                      info.host_accessible != 0};
  }

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    StreamHandle stream = {.device = device};
    TG_RETURN_IF_ERROR(TG_CALL(create_stream, device, std::string(name).c_str(), &stream.native));
    return stream;
  }
  absl::Status DestroyStream(StreamHandle stream) override {
    return TG_CALL(destroy_stream, stream.device, stream.native);
  }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    StreamInfo info = {.id = reinterpret_cast<uintptr_t>(stream.native)};
    if (table_.identify_stream != nullptr)
      TG_RETURN_IF_ERROR(TG_CALL(identify_stream, stream.device, stream.native, &info.id));
    return info;
  }

  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    EventHandle event = {.device = device};
    TG_RETURN_IF_ERROR(TG_CALL(create_event, device, &event.native));
    return event;
  }
  absl::Status DestroyEvent(EventHandle event) override {
    return TG_CALL(destroy_event, event.device, event.native);
  }
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    return TG_CALL(record_event, event.device, event.native, stream.native);
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    int32_t complete = 0;
    TG_RETURN_IF_ERROR(TG_CALL(query_event, event.device, event.native, &complete));
    return complete != 0;
  }
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return TG_CALL(wait_event, stream.device, stream.native, event.native);
  }

  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    void* address = nullptr;
    TG_RETURN_IF_ERROR(TG_CALL(allocate, device, size.count(), &address));
    if (address != nullptr && reinterpret_cast<uintptr_t>(address) % 256 == 0)
      return static_cast<std::byte*>(address);
    if (address != nullptr) Free(device, static_cast<std::byte*>(address), size).IgnoreError();
    return absl::InternalError(
        "the backend's allocate gave an address that is null or not aligned to 256 bytes");
  }
  absl::Status Free(int device, std::byte* address, Bytes size) override {
    return TG_CALL(deallocate, device, address, size.count());
  }
  absl::StatusOr<std::byte*> Reserve(int /*device*/, Bytes /*size*/) override {
    return Lacks("mapping");
  }
  absl::Status Unreserve(int /*device*/, std::byte* /*address*/, Bytes /*size*/) override {
    return Lacks("mapping");
  }
  absl::Status Map(int /*device*/, std::byte* /*address*/, Bytes /*size*/) override {
    return Lacks("mapping");
  }
  absl::Status Unmap(int /*device*/, std::byte* /*address*/, Bytes /*size*/) override {
    return Lacks("mapping");
  }
  // Whether one device's kernels reach another's memory is between the caller and its backend.
  absl::Status EnablePeerAccess(int /*device*/, int /*owner*/) override { return absl::OkStatus(); }
  absl::Status Pin(std::byte* address, Bytes size) override {
    return TG_CALL(pin, address, size.count());
  }
  absl::Status Unpin(std::byte* address, Bytes size) override {
    return TG_CALL(unpin, address, size.count());
  }

  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    return TG_CALL(copy, stream.device, stream.native, to, from, size.count());
  }
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    return TG_CALL(fill, stream.device, stream.native, to, static_cast<uint8_t>(value),
                   size.count());
  }
  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    using Function = absl::AnyInvocable<void() &&>;
    const tg_callback run = [](void* user) {
      std::move (*std::unique_ptr<Function>(static_cast<Function*>(user)))();
    };
    Function* const boxed = std::make_unique<Function>(std::move(function)).release();
    absl::Status status = TG_CALL(run_on_stream, stream.device, stream.native, run, boxed);
    const std::unique_ptr<Function> refused(status.ok() || absl::IsAborted(status) ? nullptr
                                                                                   : boxed);
    return status;
  }
  absl::Status LoadKernel(int device, const Kernel& kernel) override {
    TG_ASSIGN_OR_RETURN(const DeviceInfo info, DescribeDevice(device));
    return info.host_accessible && kernel.host != nullptr
               ? absl::OkStatus()
               : Lacks("memory that Tidegate's kernels can reach");
  }
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid /*grid*/,
                      std::span<const std::byte> parameters) override {
    TG_RETURN_IF_ERROR(LoadKernel(stream.device, kernel));
    return RunOnHost(stream,
                     [run = kernel.host, copy = std::vector(parameters.begin(), parameters.end())] {
                       run(copy.data());
                     });
  }

 private:
  template <typename Function, typename... Arguments>
  absl::Status Call(Function function, const char* name, Arguments... arguments) const {
    if (function == nullptr) return Lacks(name);
    const tg_status code = function(table_.context, arguments...);
    if (code == TG_OK) return absl::OkStatus();
    const char* const cause =
        table_.last_error != nullptr ? table_.last_error(table_.context) : nullptr;
    return {static_cast<absl::StatusCode>(code),
            absl::StrCat("the backend's ", name,
                         " failed: ", TextOf(cause, absl::StrCat("status ", code)))};
  }

  const tg_backend table_;
  bool adopted_ = false;
};

#undef TG_CALL

}  // namespace

absl::StatusOr<std::shared_ptr<TableBackend>> TableBackend::Create(const tg_backend& table) {
  TG_ASSIGN_OR_RETURN(const tg_backend t, ReadStruct(&table, "tg_backend"));
  if (t.create_event == nullptr || t.destroy_event == nullptr || t.record_event == nullptr ||
      t.query_event == nullptr || t.wait_event == nullptr) {
    return absl::InvalidArgumentError(
        "a backend needs create_event, destroy_event, record_event, query_event and wait_event");
  }
  if ((t.create_stream == nullptr) != (t.destroy_stream == nullptr) ||
      (t.allocate == nullptr) != (t.deallocate == nullptr) ||
      (t.pin == nullptr) != (t.unpin == nullptr)) {
    return absl::InvalidArgumentError(
        "a backend that has create_stream, allocate or pin needs its opposite too");
  }
  if (t.device_count < 0 || t.device_count > 1024) {
    return absl::InvalidArgumentError(
        absl::StrCat("a backend cannot have ", t.device_count, " devices: the limit is 1024"));
  }
  return std::make_shared<Table>(t);
}

}  // namespace tidegate::internal
