// The tracer's NVTX ranges, as a profiler that is linked into the program sees them.

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/trace/span.h"
#include "tidegate/device/trace/tracer.h"
#include "tidegate/tests/support/status_matchers.h"

#define NVTX_NO_IMPL
#include "nvtx3/nvToolsExt.h"

namespace tidegate::test {
namespace {

// "+label" for each start and "-label" for each end. A range's id is its start's place.
thread_local std::vector<std::string> calls;

nvtxRangeId_t Start(const char* label) {
  calls.push_back(std::string("+") + label);
  return calls.size() - 1;
}

void End(nvtxRangeId_t id) {
  calls.push_back("-" + (id < calls.size() ? calls[id].substr(1) : ""));
}

int Attach(NvtxGetExportTableFunc_t find) {
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  static_cast<const NvtxExportTableCallbacks*>(find(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangeStartA] = reinterpret_cast<NvtxFunctionPointer>(Start);
  *table[NVTX_CBID_CORE_RangeEnd] = reinterpret_cast<NvtxFunctionPointer>(End);
  return 1;
}

TEST(NvtxTest, SpansAreRangesOnlyWhileTracing) {
  const auto label_work = [](Backend& backend) {
    const StreamHandle stream = Must(backend.CreateStream(0, "work"));
    {
      const TraceSpan outer(backend, stream, "layer");
      const TraceSpan inner(backend, stream, "attention");
    }
    EXPECT_OK(backend.DestroyStream(stream));
  };
  calls.clear();
  label_work(*Must(OpenHostBackend()));
  EXPECT_TRUE(calls.empty());
  label_work(*Tracer().Wrap(Must(OpenHostBackend())));
  EXPECT_EQ(calls, (std::vector<std::string>{"+layer", "+attention", "-attention", "-layer"}));
}

}  // namespace
}  // namespace tidegate::test

extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming,misc-use-internal-linkage): NVTX looks for it.
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = tidegate::test::Attach;
}
