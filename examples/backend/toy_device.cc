#include "toy_device.h"

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <future>
#include <iterator>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

namespace {

// --- The device's own layer, which stands for your driver.

constexpr uint64_t kMemory = 64 << 20;
constexpr uint64_t kAlignment = 256;

// Is ready when a piece of work, and so all before it on its stream, has run.
using Done = std::shared_future<void>;

Done AlreadyDone() {
  std::promise<void> promise;
  promise.set_value();
  return promise.get_future().share();
}

// An event is the end of a stream's work at its last record.
struct Event {
  Done recorded = AlreadyDone();
};

struct Stream {
  uint64_t id = 0;
  Done end = AlreadyDone();
};

struct Device {
  // Guards every Stream and Event, which orders the submissions to a stream.
  std::mutex mutex;
  uint64_t streams = 0;
  uint64_t allocated = 0;
};

Device& DeviceOf(void* context) { return *static_cast<Device*>(context); }
Stream& StreamOf(tg_stream stream) { return *static_cast<Stream*>(stream); }
Event& EventOf(void* event) { return *static_cast<Event*>(event); }

// Returns at once. The work runs after the stream's earlier work, even if the stream is destroyed.
tg_status Submit(void* context, tg_stream stream, std::function<void()> work) {
  const std::scoped_lock lock(DeviceOf(context).mutex);
  std::promise<void> promise;
  Done before = std::exchange(StreamOf(stream).end, promise.get_future().share());
  std::thread([before = std::move(before), work = std::move(work),
               promise = std::move(promise)]() mutable {
    before.wait();
    work();
    promise.set_value();
  }).detach();
  return TG_OK;
}

Done LastRecord(void* context, void* event) {
  const std::scoped_lock lock(DeviceOf(context).mutex);
  return EventOf(event).recorded;
}

// --- The table, in the three steps of docs/backend.md.

void AddEvents(tg_backend& table) {
  table.create_event = [](void*, int32_t, void** event) -> tg_status {
    *event = std::make_unique<Event>().release();
    return TG_OK;
  };
  table.destroy_event = [](void*, int32_t, void* event) -> tg_status {
    const std::unique_ptr<Event> destroyed(&EventOf(event));
    return TG_OK;
  };
  table.record_event = [](void* context, int32_t, void* event, tg_stream stream) -> tg_status {
    const std::scoped_lock lock(DeviceOf(context).mutex);
    EventOf(event).recorded = StreamOf(stream).end;
    return TG_OK;
  };
  table.query_event = [](void* context, int32_t, void* event, int32_t* complete) -> tg_status {
    const std::future_status status = LastRecord(context, event).wait_for(std::chrono::seconds(0));
    *complete = status == std::future_status::ready ? 1 : 0;
    return TG_OK;
  };
  // The wait is for the record that the event has now. A later record must not change it.
  table.wait_event = [](void* context, int32_t, tg_stream stream, void* event) {
    return Submit(context, stream, [record = LastRecord(context, event)] { record.wait(); });
  };
}

void AddMemory(tg_backend& table) {
  table.describe_device = [](void*, int32_t, tg_device_info* info) -> tg_status {
    info->memory = kMemory;
    info->host_accessible = 1;
    std::snprintf(std::data(info->name), sizeof(info->name), "toy");
    return TG_OK;
  };
  table.allocate = [](void* context, int32_t, uint64_t size, void** address) -> tg_status {
    Device& device = DeviceOf(context);
    const std::scoped_lock lock(device.mutex);
    if (size > kMemory - device.allocated) return TG_OUT_OF_MEMORY;
    *address = operator new(size, std::align_val_t{kAlignment}, std::nothrow);
    if (*address == nullptr) return TG_OUT_OF_MEMORY;
    device.allocated += size;
    return TG_OK;
  };
  table.deallocate = [](void* context, int32_t, void* address, uint64_t size) -> tg_status {
    Device& device = DeviceOf(context);
    const std::scoped_lock lock(device.mutex);
    operator delete(address, std::align_val_t{kAlignment});
    device.allocated -= size;
    return TG_OK;
  };
}

void AddStreams(tg_backend& table) {
  table.create_stream = [](void* context, int32_t, const char*, tg_stream* stream) -> tg_status {
    Device& device = DeviceOf(context);
    const std::scoped_lock lock(device.mutex);
    *stream = std::make_unique<Stream>(Stream{.id = ++device.streams}).release();
    return TG_OK;
  };
  table.destroy_stream = [](void*, int32_t, tg_stream stream) -> tg_status {
    const std::unique_ptr<Stream> destroyed(&StreamOf(stream));
    return TG_OK;
  };
  table.identify_stream = [](void*, int32_t, tg_stream stream, uint64_t* id) -> tg_status {
    *id = StreamOf(stream).id;
    return TG_OK;
  };
  table.copy = [](void* context, int32_t, tg_stream stream, void* to, const void* from,
                  uint64_t size) {
    return size == 0 ? tg_status{TG_OK}
                     : Submit(context, stream, [=] { std::memcpy(to, from, size); });
  };
  table.fill = [](void* context, int32_t, tg_stream stream, void* to, uint8_t value,
                  uint64_t size) {
    return size == 0 ? tg_status{TG_OK}
                     : Submit(context, stream, [=] { std::memset(to, value, size); });
  };
  table.run_on_stream = [](void* context, int32_t, tg_stream stream, tg_callback run, void* user) {
    return Submit(context, stream, [=] { run(user); });
  };
}

}  // namespace

tg_backend NewToyDevice() {
  tg_backend table = {.struct_size = sizeof(table),
                      .context = std::make_unique<Device>().release()};
  table.close = [](void* context) { const std::unique_ptr<Device> closed(&DeviceOf(context)); };
  AddEvents(table);
  AddMemory(table);
  AddStreams(table);
  return table;
}
