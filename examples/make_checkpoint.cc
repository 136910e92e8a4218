// Writes DIR/model.safetensors, a transformer of pseudo-random weights, to try `tidegate stream`
// on.

#include <cstdio>
#include <string>

#include "absl/strings/str_format.h"
#include "tidegate/tools/checkpoint/synthetic_checkpoint.h"

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    absl::FPrintF(stderr, "Usage: make_checkpoint DIR\n");
    return 2;
  }
  const std::string folder = argv[1];
  const absl::StatusOr<tidegate::Bytes> size = tidegate::tools::WriteSyntheticCheckpoint(folder);
  if (!size.ok()) {
    absl::FPrintF(stderr, "make_checkpoint: %s\n", size.status().message());
    return absl::IsInvalidArgument(size.status()) ? 2 : 1;
  }
  absl::PrintF("Wrote %v of weights to %s/model.safetensors\n", *size, folder);
  return 0;
}
