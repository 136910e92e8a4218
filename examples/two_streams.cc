// Uploads on one stream, computes on another, and lets go of the memory while both still run.

#include <cstdio>
#include <numeric>
#include <vector>

#include "tidegate/runtime/runtime.h"

using namespace tidegate;  // NOLINT(google-build-using-namespace)

namespace {

absl::Status Run() {
  TG_ASSIGN_OR_RETURN(auto runtime, Runtime::Open("auto", {.budget = 512_MiB}));
  TG_ASSIGN_OR_RETURN(const Stream copy, runtime->NewStream("copy"));
  TG_ASSIGN_OR_RETURN(const Stream compute, runtime->NewStream("compute"));

  TG_ASSIGN_OR_RETURN(const HostBuffer result, runtime->NewHostBuffer(Bytes(sizeof(int))));
  {
    std::vector<int> values(1'000'000);
    std::iota(values.begin(), values.end(), 0);
    TG_ASSIGN_OR_RETURN(const HostBuffer host,
                        HostBuffer::Adopt(runtime->shared_sync(), std::move(values)));
    TG_ASSIGN_OR_RETURN(const Blob weights, runtime->NewBlob(host.size(), copy, "weights"));
    TG_RETURN_IF_ERROR(Copy(weights, host, copy));
    // Waits for the upload, on the device. A kernel would open weights.Read(compute) instead.
    TG_RETURN_IF_ERROR(
        Copy(result, weights, compute, {.from_offset = host.size() - result.size()}));
  }  // Safe: neither buffer is reused before its copies end.

  TG_ASSIGN_OR_RETURN(const ReadView last, result.ReadOnHost());
  std::printf("The last value on %s is %d.\n", runtime->device_info().name.c_str(),
              *reinterpret_cast<const int*>(last.data()));
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
