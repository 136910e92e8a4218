// Takes the ordering service alone, through the C++ interface.

#include <atomic>
#include <cstdio>

#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/sync/sync_manager.h"

// It names no Abseil target itself, so this comes by way of Tidegate's.
#ifndef OWN_ABSEIL
#error "Tidegate did not take this project's Abseil"
#endif

namespace {

absl::Status Run() {
  std::atomic<bool> worked = false;
  TG_ASSIGN_OR_RETURN(auto backend, tidegate::OpenHostBackend());
  const auto sync = tidegate::SyncManager::Create(backend);
  TG_ASSIGN_OR_RETURN(const tidegate::Stream stream, sync->NewStream("work"));
  TG_RETURN_IF_ERROR(backend->RunOnHost(stream.handle(), [&] { worked = true; }));
  TG_RETURN_IF_ERROR(sync->ReleaseWhenComplete(sync->Mark(stream), [&] {
    std::printf("released %s the work, with our own Abseil\n", worked ? "after" : "before");
  }));
  return sync->Shutdown(absl::InfiniteDuration());
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
