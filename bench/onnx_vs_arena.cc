// Runs a BERT-like encoder in ONNX Runtime on its own arena and from our pool, each in processes of
// its own. It fails unless all outputs are the same bits and the pool really held the memory.

#include <onnxruntime_cxx_api.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "tidegate/adapters/onnxruntime.h"

namespace {

using Clock = std::chrono::steady_clock;
using File = std::unique_ptr<std::FILE, decltype(&std::fclose)>;

// Sentences and tokens. A server sees many shapes, and that is what tries an allocator.
constexpr std::array<std::array<int64_t, 2>, 6> kBatches = {
    {{1, 16}, {8, 32}, {4, 128}, {16, 64}, {2, 256}, {8, 256}}};
// The first pass grows the memory, and is timed apart.
constexpr int kPasses = 4;
constexpr int kProcesses = 5;
constexpr double kMiB = 1 << 20;

struct Figures {
  double load_ms = 0;
  double first_pass_ms = 0;
  double later_pass_ms = 0;
  double resident_mib = 0;
  double pool_live_mib = 0;
  double pool_reserved_mib = 0;
};

void Require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}
void Check(tg_status status) { Require(status == TG_OK, tg_last_error()); }

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Adds the time of the model alone to `milliseconds`.
Ort::Value Encode(Ort::Session& session, const std::array<int64_t, 2>& shape, std::mt19937& random,
                  double& milliseconds) {
  const auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  std::vector<int64_t> tokens(shape[0] * shape[1]);
  for (int64_t& token : tokens) token = 1000 + static_cast<int64_t>(random() % 20000);
  std::vector<int64_t> mask(tokens.size(), 1);
  std::vector<int64_t> types(tokens.size(), 0);
  std::vector<Ort::Value> inputs;
  for (std::vector<int64_t>* values : {&tokens, &mask, &types}) {
    inputs.push_back(
        Ort::Value::CreateTensor(cpu, values->data(), values->size(), shape.data(), shape.size()));
  }
  const std::array names = {"input_ids", "attention_mask", "token_type_ids"};
  const char* const output = "last_hidden_state";
  const Clock::time_point start = Clock::now();
  std::vector<Ort::Value> outputs =
      session.Run(Ort::RunOptions(), names.data(), inputs.data(), inputs.size(), &output, 1);
  milliseconds += MillisecondsSince(start);
  return std::move(outputs[0]);
}

// With no runtime, ONNX Runtime keeps its defaults.
Figures RunModel(const char* model, tg_runtime* runtime, std::FILE* outputs) {
  std::optional<tidegate::OnnxAllocator> allocator;
  Ort::Env env;
  Ort::SessionOptions options;
  tg_stream probe = nullptr;
  if (runtime != nullptr) {
    env.RegisterAllocator(&allocator.emplace(runtime, Ort::GetApi()));
    options.AddConfigEntry("session.use_env_allocators", "1");
    Check(tg_stream_create(runtime, -1, "probe", &probe));
  }
  Figures figures;
  const Clock::time_point start = Clock::now();
  Ort::Session session(env, model, options);
  figures.load_ms = MillisecondsSince(start);
  if (runtime != nullptr) {
    tg_memory_stats stats = {.struct_size = sizeof(stats)};
    Check(tg_pool_stats(runtime, -1, &stats));
    // The matrices that it repacks. It leaves the embeddings, half of the file, in its own memory.
    Require(stats.live > std::filesystem::file_size(model) / 3, "the weights are not in the pool");
  }
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): each process gets the same.
  for (int pass = 0; pass < kPasses; ++pass) {
    for (const auto& shape : kBatches) {
      Ort::Value value =
          Encode(session, shape, random, pass == 0 ? figures.first_pass_ms : figures.later_pass_ms);
      void* const data = value.GetTensorMutableRawData();
      Require(std::fwrite(data, value.GetTensorSizeInBytes(), 1, outputs) == 1,
              "cannot save an output");
      // It accepts only what the pool has handed out. Once is enough, since it delays the reuse.
      if (runtime != nullptr && pass + 1 == kPasses && &shape == &kBatches.back())
        Check(tg_pool_use(runtime, data, probe));
    }
  }
  figures.later_pass_ms /= kPasses - 1;
  return figures;
}

Figures RunFromPool(const char* model, std::FILE* outputs) {
  const tg_runtime_options options = {.struct_size = sizeof(options), .device = "host"};
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(&options, &runtime));
  Figures figures = RunModel(model, runtime, outputs);
  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  Check(tg_pool_stats(runtime, -1, &stats));
  Require(stats.live == 0, "ONNX Runtime did not free all that it took");
  figures.pool_live_mib = static_cast<double>(stats.peak_live) / kMiB;
  figures.pool_reserved_mib = static_cast<double>(stats.peak_reserved) / kMiB;
  Check(tg_runtime_close(runtime));
  return figures;
}

File TemporaryFile() {
  File file(std::tmpfile(), std::fclose);
  Require(file != nullptr, "cannot create a temporary file");
  return file;
}

Figures RunInChild(const char* model, bool from_pool, std::FILE* outputs) {
  const File report = TemporaryFile();
  Figures figures;
  const pid_t child = fork();
  Require(child >= 0, "cannot start a process");
  if (child == 0) {
    // An exception ends the child through main().
    figures = from_pool ? RunFromPool(model, outputs) : RunModel(model, nullptr, outputs);
    const bool saved = std::fwrite(&figures, sizeof(figures), 1, report.get()) == 1 &&
                       std::fflush(report.get()) == 0 && std::fflush(outputs) == 0;
    _exit(saved ? 0 : 1);
  }
  int status = 0;
  rusage usage{};
  Require(wait4(child, &status, 0, &usage) == child && status == 0, "a run failed");
  Require(pread(fileno(report.get()), &figures, sizeof(figures), 0) == sizeof(figures),
          "a run left no report");
  figures.resident_mib = static_cast<double>(usage.ru_maxrss) / 1024;
  return figures;
}

// Returns their size. It reads a piece at a time, or the next child would inherit the memory.
off_t RequireSameBytes(std::FILE* a, std::FILE* b) {
  std::array<char, 1 << 16> left{};
  std::array<char, 1 << 16> right{};
  for (off_t offset = 0;;) {
    const ssize_t size = pread(fileno(a), left.data(), left.size(), offset);
    Require(
        size >= 0 && pread(fileno(b), right.data(), right.size(), offset) == size && left == right,
        "the outputs differ");
    if (size == 0) return offset;
    offset += size;
  }
}

void PrintRow(const char* name, double Figures::* figure,
              const std::array<std::vector<Figures>, 2>& runs) {
  std::printf("%-28s", name);
  for (std::vector<Figures> side : runs) {
    std::ranges::sort(side, {}, figure);
    std::printf("%8.1f (%6.1f to %6.1f)", side[side.size() / 2].*figure, side.front().*figure,
                side.back().*figure);
  }
  std::printf("\n");
}

void Compare(const char* model) {
  std::array<std::vector<Figures>, 2> runs;
  off_t compared = 0;
  for (int i = 0; i < kProcesses; ++i) {
    const File arena = TemporaryFile();
    const File pool = TemporaryFile();
    runs[0].push_back(RunInChild(model, false, arena.get()));
    runs[1].push_back(RunInChild(model, true, pool.get()));
    compared += RequireSameBytes(arena.get(), pool.get());
  }
  Require(compared > 0, "the model gave no output");
  std::printf("ONNX Runtime %s. The median and range of %d processes each.\n%28s%27s%27s\n",
              Ort::GetVersionString().c_str(), kProcesses, "", "its own arena", "our pool");
  PrintRow("peak resident memory, MiB", &Figures::resident_mib, runs);
  PrintRow("peak live in the pool, MiB", &Figures::pool_live_mib, runs);
  PrintRow("peak held by the pool, MiB", &Figures::pool_reserved_mib, runs);
  PrintRow("load, ms", &Figures::load_ms, runs);
  PrintRow("first pass, ms", &Figures::first_pass_ms, runs);
  PrintRow("each later pass, ms", &Figures::later_pass_ms, runs);
  std::printf("All %.0f MiB of outputs are the same bits.\n", static_cast<double>(compared) / kMiB);
}

}  // namespace

int main(int argc, char** argv) try {
  Require(argc == 2, "give the path of onnx/model.onnx from Xenova/all-MiniLM-L6-v2");
  Compare(argv[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "onnx_vs_arena: %s\n", error.what());
  return 1;
}
