// The C interface's runtime, streams, plain work, checker and tracer.

#include <memory>
#include <string>
#include <utility>

#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/embed/internal/table_backend.h"

namespace tidegate::internal {
namespace {

struct TracerHandle {
  static constexpr std::string_view kKind = "tracer";
  Tracer tracer;
};

constinit HandleTable<tg_tracer, TracerHandle, 'T', 1024> tracers;

tg_status WriteFile(tg_tracer* tracer, const char* path,
                    absl::Status (Tracer::*write)(const std::string&) const) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const TracerHandle* const handle, tracers.Find(tracer));
    TG_RETURN_IF_ERROR(NotNull(path, "the path"));
    return (handle->tracer.*write)(path);
  });
}

Import ImportOf(int32_t mode) { return mode == TG_IMPORT_LAZY ? Import::kLazy : Import::kEager; }

absl::StatusOr<RuntimeOptions> OptionsOf(const tg_runtime_options& given) {
  TG_RETURN_IF_ERROR(CheckConstant(given.polling, TG_POLLING_MANUAL, "polling"));
  TG_RETURN_IF_ERROR(CheckConstant(given.foreign_streams, TG_IMPORT_LAZY, "foreign_streams"));
  RuntimeOptions options = {.budget = LimitOf(given.budget),
                            .host_budget = LimitOf(given.host_budget),
                            .check = given.check != 0};
  if (given.granule != 0) options.granule = Bytes(given.granule);
  if (given.alignment != 0) options.pool.alignment = Bytes(given.alignment);
  options.pool.separate_small_blocks = given.separate_small_blocks != 0;
  if (given.pool_granule != 0) options.pool.granule = Bytes(given.pool_granule);
  if (given.polling == TG_POLLING_LOW_LATENCY) options.sync.polling = Polling::kLowLatency;
  if (given.polling == TG_POLLING_MANUAL) options.sync.polling = Polling::kManual;
  if (given.on_warning != nullptr) {
    options.sync.warn = [warn = given.on_warning, user = given.user](std::string_view message) {
      warn(user, std::string(message).c_str());
    };
  }
  if (given.on_race != nullptr) {
    options.checker.on_race = [report = given.on_race, user = given.user](const Race& race) {
      report(user, race.message.c_str());
    };
  }
  if (given.tracer != nullptr) {
    TG_ASSIGN_OR_RETURN(const TracerHandle* const handle, tracers.Find(given.tracer));
    options.tracer = handle->tracer;
  }
  return options;
}

absl::StatusOr<tg_runtime*> Open(const tg_runtime_options* given) {
  TG_ASSIGN_OR_RETURN(const tg_runtime_options settings, ReadStruct(given, "tg_runtime_options"));
  TG_ASSIGN_OR_RETURN(const RuntimeOptions options, OptionsOf(settings));
  std::shared_ptr<TableBackend> own;
  if (settings.backend != nullptr) {
    if (settings.device != nullptr)
      return absl::InvalidArgumentError("give a device or a backend, not both");
    if (settings.granule != 0)
      return absl::InvalidArgumentError("a backend gives its granule in describe_device");
    TG_ASSIGN_OR_RETURN(own, TableBackend::Create(*settings.backend));
  }
  TG_ASSIGN_OR_RETURN(auto runtime, own != nullptr
                                        ? Runtime::Open(DeviceChoice{own}, options)
                                        : Runtime::Open(TextOf(settings.device, "auto"), options));
  TG_ASSIGN_OR_RETURN(
      tg_runtime* const handle,
      runtimes.Add(std::make_unique<RuntimeHandle>(RuntimeHandle{std::make_shared<EmbeddedRuntime>(
          std::move(runtime), ImportOf(settings.foreign_streams))})));
  if (own != nullptr) own->Adopt();
  return handle;
}

absl::Status Declare(EmbeddedRuntime& runtime, std::optional<StreamHandle> stream, int32_t access,
                     const void* address, uint64_t size, const char* label) {
  TG_RETURN_IF_ERROR(CheckConstant(access, TG_WRITE, "the access"));
  // No source location is passed: the C caller's is unknown, and this file's would only mislead.
  (access == TG_WRITE ? DeclareWrite : DeclareRead)(runtime.runtime().backend(), stream, address,
                                                    Bytes(size), TextOf(label),
                                                    std::source_location());
  return absl::OkStatus();
}

}  // namespace
}  // namespace tidegate::internal

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

tg_status tg_runtime_open(const tg_runtime_options* options, tg_runtime** runtime) {
  return Guard(runtime, [=] { return Open(options); });
}

tg_status tg_runtime_close(tg_runtime* runtime) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const handle, runtimes.Find(runtime));
    TG_RETURN_IF_ERROR(
        handle->dependents.CheckClosable("runtime", "offloaders, graphs or private pools"));
    // Shut down while the handle is still open, so that the last releases can call back in.
    SyncManager& sync = handle->embedded->sync();
    absl::Status status = sync.Shutdown(sync.options().shutdown_timeout);
    status.Update(runtimes.Close(runtime));
    return status;
  });
}

tg_status tg_runtime_device(tg_runtime* runtime, tg_device_info* info) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) {
    const DeviceInfo& device = r.runtime().device_info();
    tg_device_info whole = {0, device.memory.count(), device.granule.count(),
                            device.host_accessible ? 1 : 0, r.runtime().device()};
    device.name.copy(std::data(whole.name), sizeof(whole.name) - 1);
    return WriteStruct(whole, info, "tg_device_info");
  }));
}

tg_status tg_runtime_stats(tg_runtime* runtime, tg_sync_stats* stats) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) {
    const SyncStats s = r.sync().stats();
    const Checker* const checker = r.runtime().checker();
    return WriteStruct(tg_sync_stats{0, s.events_recorded, s.queries, s.waits_issued,
                                     s.waits_skipped, s.releases_pending, s.releases_leaked,
                                     checker != nullptr ? checker->races() : 0},
                       stats, "tg_sync_stats");
  }));
}

tg_status tg_poll(tg_runtime* runtime) {
  return Guard(On(runtime, [](EmbeddedRuntime& r) {
    r.sync().Poll();
    return absl::OkStatus();
  }));
}

tg_status tg_tracer_open(uint64_t limit, tg_tracer** tracer) {
  return Guard(tracer, [=] {
    TraceOptions options;
    if (limit != 0) options.limit = Bytes(limit);
    return tracers.Add(std::make_unique<TracerHandle>(TracerHandle{Tracer(options)}));
  });
}

tg_status tg_tracer_close(tg_tracer* tracer) {
  return Guard([=] { return tracers.Close(tracer); });
}

tg_status tg_tracer_write_trace(tg_tracer* tracer, const char* path) {
  return WriteFile(tracer, path, &Tracer::WriteTrace);
}

tg_status tg_tracer_write_snapshot(tg_tracer* tracer, const char* path) {
  return WriteFile(tracer, path, &Tracer::WriteSnapshot);
}

tg_status tg_tracer_classify(tg_runtime* runtime, const void* address, const char* kind) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_RETURN_IF_ERROR(NotNull(kind, "the kind"));
    if (Backend& backend = r.runtime().backend(); backend.wants_annotations())
      backend.Notify({.what = Notice::What::kClassified, .label = kind, .address = address});
    return absl::OkStatus();
  }));
}

tg_status tg_stream_create(tg_runtime* runtime, int32_t device, const char* name,
                           tg_stream* stream) {
  return Guard(stream, On(runtime, [=](EmbeddedRuntime& r) -> absl::StatusOr<tg_stream> {
                 TG_ASSIGN_OR_RETURN(const int index, r.DeviceOf(device));
                 return r.NewStream(index, TextOf(name, "unnamed"));
               }));
}

tg_status tg_stream_import(tg_runtime* runtime, int32_t device, tg_stream stream, int32_t mode) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_RETURN_IF_ERROR(CheckConstant(mode, TG_IMPORT_LAZY, "the mode"));
    TG_ASSIGN_OR_RETURN(const int index, r.DeviceOf(device));
    return r.ImportStream({stream, index}, ImportOf(mode));
  }));
}

tg_status tg_stream_retire(tg_runtime* runtime, tg_stream stream) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) { return r.Retire(stream); }));
}

tg_status tg_copy(tg_runtime* runtime, tg_stream stream, void* to, const void* from,
                  uint64_t size) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) -> absl::Status {
    if (size == 0) return absl::OkStatus();
    TG_RETURN_IF_ERROR(NotNull(to, "the target"));
    TG_RETURN_IF_ERROR(NotNull(from, "the source"));
    return r.runtime().backend().Copy(on.handle(), to, from, Bytes(size));
  }));
}

tg_status tg_fill(tg_runtime* runtime, tg_stream stream, void* to, uint8_t value, uint64_t size) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) -> absl::Status {
    if (size == 0) return absl::OkStatus();
    TG_RETURN_IF_ERROR(NotNull(to, "the target"));
    return r.runtime().backend().Fill(on.handle(), to, std::byte{value}, Bytes(size));
  }));
}

tg_status tg_run_on_stream(tg_runtime* runtime, tg_stream stream, tg_callback function,
                           void* user) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) {
    if (function == nullptr) return IsNull("the function");
    return r.runtime().backend().RunOnHost(on.handle(), [=] { function(user); });
  }));
}

tg_status tg_declare(tg_runtime* runtime, tg_stream stream, int32_t access, const void* address,
                     uint64_t size, const char* label) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) {
    return Declare(r, on.handle(), access, address, size, label);
  }));
}

tg_status tg_declare_on_host(tg_runtime* runtime, int32_t access, const void* address,
                             uint64_t size, const char* label) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) {
    return Declare(r, std::nullopt, access, address, size, label);
  }));
}
