// `stream` on a file that is not cached, beside its two halves: plain reading, and checksumming.
//
// The counter `ratio` is stream's speed over that of the slower half. TIDEGATE_BENCH_DEVICE names
// the device. TIDEGATE_BENCH_MODEL names a checkpoint to use in place of a synthetic one, which is
// written under TMPDIR or /var/tmp; that should be a disk.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "benchmark/benchmark.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/checkpoint/stream_checkpoint.h"
#include "tidegate/tools/checkpoint/synthetic_checkpoint.h"
#include "tidegate/tools/kernels/kernels.h"

namespace tidegate {
namespace {

using internal::File;

std::string Environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

double Now() { return absl::ToDoubleSeconds(Clock::Monotonic().Now()); }

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// Matters where the file system cannot bypass the page cache, and finishes any writing.
void Evict(const std::set<std::string>& paths) {
  for (const std::string& path : paths) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) continue;
    fsync(descriptor);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }
}

// As `dd iflag=direct bs=8M` reads: front to back, a piece at a time, going round `memory`.
absl::StatusOr<double> SecondsToRead(const std::set<std::string>& paths,
                                     std::span<std::byte> memory, Bytes piece) {
  const double start = Now();
  for (const std::string& path : paths) {
    TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Open(path));
    for (Bytes at; at < file->info().size; at += piece) {
      TG_RETURN_IF_ERROR(
          file->Read(at.count(), memory.subspan(at.count() % memory.size(), piece.count())));
    }
  }
  return Now() - start;
}

// The same reads, but through that much memory that is touched for the first time, as `stream`'s
// is. One buffer stays in the processor's cache, which a virtual disk that copies gains much from.
absl::StatusOr<double> SecondsToReadThrough(const std::set<std::string>& paths, Bytes memory) {
  constexpr Bytes kPiece = 8_MiB;
  TG_ASSIGN_OR_RETURN(const std::unique_ptr<Runtime> runtime, Runtime::Open("host"));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime->NewStream("reads"));
  TG_ASSIGN_OR_RETURN(const Blob blob, runtime->NewBlob(RoundUp(memory, kPiece), stream));
  TG_ASSIGN_OR_RETURN(const WriteView view, blob.WriteOnHost());
  return SecondsToRead(paths, view.bytes(), kPiece);
}

// The same launches as `stream` makes, over memory that is already on the device.
absl::StatusOr<double> SecondsToChecksum(Runtime& runtime, const Checkpoint& checkpoint,
                                         const Blob& memory) {
  const Stream& stream = memory.stream();
  TG_RETURN_IF_ERROR(runtime.sync().HostWait(stream));
  TG_ASSIGN_OR_RETURN(const WriteView view, memory.Write());
  auto* const crc = reinterpret_cast<uint32_t*>(view.data());
  const std::span<const std::byte> data = view.bytes().subspan(256);
  const double start = Now();
  size_t at = 0;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    const size_t length = tensor.data.length.count();
    if (at + length > data.size()) at = 0;
    TG_RETURN_IF_ERROR(
        tools::LaunchCrc32(runtime.backend(), stream.handle(), data.subspan(at, length), crc));
    at += RoundUp(Bytes(length), 256_B).count();
  }
  TG_RETURN_IF_ERROR(runtime.sync().HostWait(stream));
  return Now() - start;
}

// A new runtime each time, as the command has, so that mapping the memory is part of the time.
absl::StatusOr<tools::StreamResult> StreamOnce(const std::string& device,
                                               const Checkpoint& checkpoint, Bytes budget) {
  TG_ASSIGN_OR_RETURN(const std::unique_ptr<Runtime> runtime,
                      Runtime::Open(device, {.budget = budget}));
  return tools::StreamCheckpoint(*runtime, checkpoint);
}

absl::Status Compare(benchmark::State& state, const std::string& model) {
  const std::string device = Environment("TIDEGATE_BENCH_DEVICE", "host");
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(model));
  std::set<std::string> paths;
  for (const TensorInfo& tensor : checkpoint.tensors()) paths.insert(tensor.data.file->path);
  TG_ASSIGN_OR_RETURN(const tools::StreamResult first,
                      StreamOnce(device, checkpoint, Bytes::Unlimited()));
  const Bytes budget = std::max(checkpoint.size() / 4, first.overlap_budget);

  // Unpinned, to leave `stream` what the system allows to be locked.
  TG_ASSIGN_OR_RETURN(const std::unique_ptr<Runtime> runtime,
                      Runtime::Open(device, {.arena = {.pin = false}}));
  TG_RETURN_IF_ERROR(tools::LoadKernels(runtime->backend(), runtime->device()));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime->NewStream("checksums"));
  TG_ASSIGN_OR_RETURN(const Blob memory, runtime->NewBlob(budget, stream));
  TG_RETURN_IF_ERROR(Fill(memory, std::byte{1}, stream));
  TG_ASSIGN_OR_RETURN(
      const HostBuffer buffer,
      HostBuffer::Allocate(runtime->arena(), 8_MiB, "reads", File::kDirectAlignment));

  TG_ASSIGN_OR_RETURN(const WriteView one_buffer, buffer.WriteOnHost());

  // A disk's speed drifts, so all of them are timed in turns and each turn gives a ratio.
  std::vector<double> reads;
  std::vector<double> wide_reads;
  std::vector<double> checksums;
  std::vector<double> streams;
  std::vector<double> ratios;
  while (state.KeepRunning()) {
    Evict(paths);
    TG_ASSIGN_OR_RETURN(reads.emplace_back(),
                        SecondsToRead(paths, one_buffer.bytes(), buffer.size()));
    Evict(paths);
    TG_ASSIGN_OR_RETURN(wide_reads.emplace_back(),
                        SecondsToReadThrough(paths, first.overlap_budget));
    TG_ASSIGN_OR_RETURN(checksums.emplace_back(), SecondsToChecksum(*runtime, checkpoint, memory));
    Evict(paths);
    TG_ASSIGN_OR_RETURN(const tools::StreamResult result, StreamOnce(device, checkpoint, budget));
    streams.push_back(absl::ToDoubleSeconds(result.time));
    ratios.push_back(std::max(reads.back(), checksums.back()) / streams.back());
    state.SetIterationTime(streams.back());
  }
  const double gigabytes = static_cast<double>(checkpoint.size().count()) / 1e9;
  state.counters["read_GBps"] = gigabytes / Median(reads);
  state.counters["wide_read_GBps"] = gigabytes / Median(wide_reads);
  state.counters["checksum_GBps"] = gigabytes / Median(checksums);
  state.counters["stream_GBps"] = gigabytes / Median(streams);
  state.counters["ratio"] = Median(ratios);
  return absl::OkStatus();
}

absl::Status CompareOnSyntheticModel(benchmark::State& state) {
  std::string folder = Environment("TMPDIR", "/var/tmp") + "/tidegate-bench-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, folder);
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  TG_RETURN_IF_ERROR(tools::WriteSyntheticCheckpoint(folder).status());
  return Compare(state, folder);
}

void BM_StreamUncached(benchmark::State& state) {
  const std::string model = Environment("TIDEGATE_BENCH_MODEL", "");
  const absl::Status status =
      model.empty() ? CompareOnSyntheticModel(state) : Compare(state, model);
  if (!status.ok()) state.SkipWithError(status.ToString());
}
BENCHMARK(BM_StreamUncached)->Iterations(9)->UseManualTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tidegate
