// Loads an ONNX model into the pool, under a budget.

#include <onnxruntime_cxx_api.h>

#include <exception>
#include <iostream>
#include <memory>
#include <stdexcept>

#include "tidegate/adapters/onnxruntime.h"

namespace {

void Check(tg_status status) {
  if (status != TG_OK) throw std::runtime_error(tg_last_error());
}

void Load(const char* model, const char* budget) {
  tg_runtime_options settings = {.struct_size = sizeof(settings), .device = "host"};
  Check(tg_parse_size(budget, &settings.budget));
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(&settings, &runtime));
  const std::unique_ptr<tg_runtime, decltype(&tg_runtime_close)> open(runtime, tg_runtime_close);

  // In this order, each outlives what uses it.
  tidegate::OnnxAllocator allocator(runtime, Ort::GetApi());
  Ort::Env env;
  env.RegisterAllocator(&allocator);
  Ort::SessionOptions options;
  options.AddConfigEntry("session.use_env_allocators", "1");
  const Ort::Session session(env, model, options);

  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  Check(tg_pool_stats(runtime, -1, &stats));
  std::cout << "The session holds " << stats.live << " bytes of the pool.\n";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("Usage: onnx_session MODEL.onnx BUDGET");
  Load(argv[1], argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
