// Forgets a wait between two streams, and lets the checker find it. With --fixed it waits.

#include <cstdio>
#include <string_view>

#include "tidegate/runtime/runtime.h"

using namespace tidegate;  // NOLINT(google-build-using-namespace)

namespace {

absl::StatusOr<uint64_t> CountRaces(bool fixed) {
  TG_ASSIGN_OR_RETURN(auto runtime, Runtime::Open("auto", {.check = true}));
  TG_ASSIGN_OR_RETURN(const Stream producer, runtime->NewStream("producer"));
  TG_ASSIGN_OR_RETURN(const Stream consumer, runtime->NewStream("consumer"));
  Pool& pool = runtime->pool();

  // A Blob would insert the wait itself. With a raw allocation that is the program's job.
  TG_ASSIGN_OR_RETURN(const Allocation logits, pool.Allocate(1_MiB, producer, {.label = "logits"}));
  TG_RETURN_IF_ERROR(pool.Use(logits, consumer));
  // Use() has covered the memory's previous users, but not the work that follows.

  // Each of these two lines would follow the launch of a kernel.
  DeclareWrite(runtime->backend(), producer.handle(), logits.data(), logits.size());
  if (fixed) TG_RETURN_IF_ERROR(runtime->sync().Wait(consumer, runtime->sync().Mark(producer)));
  DeclareRead(runtime->backend(), consumer.handle(), logits.data(), logits.size());

  TG_RETURN_IF_ERROR(pool.Free(logits));
  return runtime->checker()->races();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<uint64_t> races =
      CountRaces(argc > 1 && std::string_view(argv[1]) == "--fixed");
  if (!races.ok()) {
    std::fprintf(stderr, "%s\n", races.status().ToString().c_str());
    return 2;
  }
  std::puts(*races == 0 ? "No races." : "Run it again with --fixed.");
  return *races == 0 ? 0 : 1;
}
