// Lends the memory of some weights to other work, and takes it back with its contents.

#include <cstdio>

#include "tidegate/runtime/runtime.h"

using namespace tidegate;  // NOLINT(google-build-using-namespace)

namespace {

absl::Status Run() {
  TG_ASSIGN_OR_RETURN(auto runtime, Runtime::Open("auto", {.budget = 64_MiB}));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime->NewStream("compute"));
  TG_ASSIGN_OR_RETURN(Pool pool, runtime->NewPool());  // Under the same budget.
  const Blob weights(pool, stream, 48_MiB, "weights");
  TG_RETURN_IF_ERROR(Fill(weights, std::byte{7}, stream));

  TG_RETURN_IF_ERROR(pool.Pause());
  {
    TG_ASSIGN_OR_RETURN(const Blob other, runtime->NewBlob(64_MiB, stream));
    TG_RETURN_IF_ERROR(Fill(other, std::byte{9}, stream));  // This fits only now.
  }
  TG_RETURN_IF_ERROR(pool.Resume());

  TG_ASSIGN_OR_RETURN(const HostBuffer result, runtime->NewHostBuffer(1_B));
  TG_RETURN_IF_ERROR(Copy(result, weights, stream, {.size = 1_B}));
  TG_ASSIGN_OR_RETURN(const ReadView first, result.ReadOnHost());
  std::printf("The weights still hold %d.\n", static_cast<int>(*first.data()));
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
