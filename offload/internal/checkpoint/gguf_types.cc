#include "tidegate/offload/internal/checkpoint/gguf_types.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "tidegate/offload/internal/checkpoint/tensor_list.h"

namespace tidegate::internal::gguf {
namespace {

struct Type {
  uint64_t number;
  std::string_view name;
  // A block holds this many elements in this many bytes. A plain type has a Dtype of the same name.
  int64_t elements = 1;
  uint64_t bytes = 0;
};

// As in the gguf package 0.19. The numbers in between belong to types that ggml has dropped.
// Q8_1 has 36 bytes inside ggml, which uses it for activations and not in model files.
constexpr auto kTypes = std::to_array<Type>({
    {0, "F32"},
    {1, "F16"},
    {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},
    {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},
    {9, "Q8_1", 32, 40},
    {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},
    {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {29, "IQ1_M", 256, 56},
    {30, "BF16"},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
});

}  // namespace

absl::Status SetType(uint64_t number, TensorInfo& tensor) {
  const auto* const type = std::ranges::find(kTypes, number, &Type::number);
  if (type == kTypes.end()) {
    return BadTensor(tensor.name, "unknown type ", number,
                     number < kTypes.back().number
                         ? ", which ggml has dropped. Quantise the model again."
                         : ". The file is damaged, or from a newer ggml or a fork of it.");
  }
  tensor.dtype = DtypeFromName(type->name).value_or(Dtype::kU8);
  // For a block type this is the number of elements.
  const absl::StatusOr<Bytes> size = ContiguousSize(tensor.dtype, tensor.shape);
  if (!size.ok()) return BadTensor(tensor.name, "its shape overflows");
  tensor.data.length = *size;
  if (type->elements == 1) return absl::OkStatus();

  const int64_t row = tensor.shape.empty() ? 1 : tensor.shape.back();
  if (row % type->elements != 0) {
    return BadTensor(tensor.name, "its rows of ", row, " are no whole number of ", type->name,
                     " blocks, which have ", type->elements, " elements");
  }
  tensor.block_type = type->name;
  tensor.data.length = Bytes(size->count() / type->elements * type->bytes);
  return absl::OkStatus();
}

}  // namespace tidegate::internal::gguf
