// The table of kernels. To add one, add a line here and its body's library to BUILD.bazel.

#include "tidegate/tests/fake_cuda/kernels.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "tidegate/memory/kernels/convert_body.h"
#include "tidegate/tests/device/affine_body.h"
#include "tidegate/tests/fake_cuda/blas_body.h"
#include "tidegate/tests/training/chain_body.h"
#include "tidegate/tools/kernels/crc32_body.h"
#include "tidegate/tools/kernels/pattern_body.h"
#include "tidegate/training/kernels/adamw_body.h"

namespace tidegate::fake_cuda {
namespace {

template <typename Parameters, void (*kBody)(const Parameters&, uint64_t, uint64_t)>
constexpr KernelBody Entry(std::string_view name) {
  const auto run = [](const void* bytes, uint64_t threads) {
    Parameters parameters;
    std::memcpy(&parameters, bytes, sizeof(parameters));
    // Backwards, so that a body which counts on the order of its threads goes wrong.
    for (uint64_t thread = threads; thread-- > 0;) kBody(parameters, thread, threads);
  };
  return {.name = name, .parameter_size = sizeof(Parameters), .run = run};
}

constexpr std::array kBodies{
    Entry<internal::ConvertParameters, internal::ConvertBody>("tg_convert"),
    Entry<test::AffineParameters, test::Affine>("tg_test_affine"),
    Entry<GemmParameters, GemmBody>("tg_test_gemm"),
    Entry<AsumParameters, AsumBody>("tg_test_asum"),
    Entry<test::ChainParameters, test::Chain>("tg_test_chain"),
    Entry<tools::Crc32Parameters, tools::Crc32Body>("tg_crc32"),
    Entry<tools::PatternParameters, tools::PatternBody>("tg_pattern"),
    Entry<internal::Batch<internal::AdamWParameters>, internal::AdamWBatchBody>("tg_adamw"),
    Entry<internal::Batch<internal::SumSquaresParameters>, internal::SumSquaresBatchBody>(
        "tg_sum_squares"),
};

}  // namespace

std::span<const KernelBody> KernelBodies() { return kBodies; }

}  // namespace tidegate::fake_cuda
