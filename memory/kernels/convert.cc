#include "tidegate/memory/kernels/convert.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/kernels/convert_run.h"
#include "tidegate/memory/kernels/image.h"

namespace tidegate::internal {
namespace {

// Returns an axis of one element, whose strides are the element's sizes.
ConvertAxis ElementOf(Conversion conversion) {
  ConvertAxis element = {};
  Visit(conversion, [&]<typename Op>(Op /*op*/) {
    element = {1, sizeof(typename Op::To), sizeof(typename Op::From)};
  });
  return element;
}

bool Continues(const ConvertAxis& outer, const ConvertAxis& inner) {
  return outer.to_stride == inner.to_stride * inner.extent &&
         outer.from_stride == inner.from_stride * inner.extent;
}

// Merges the job's axes into as few as possible, so that rows are long and a thread seldom divides.
std::vector<ConvertAxis> MergedAxes(const ConvertJob& job) {
  const ConvertAxis element = ElementOf(job.conversion);
  std::vector<ConvertAxis> axes;
  for (size_t i = job.to_layout.shape().size(); i-- > 0;) {
    const ConvertAxis axis = {static_cast<uint64_t>(job.to_layout.shape()[i]),
                              job.to_layout.strides()[i] * element.to_stride,
                              job.from_layout.strides()[i] * element.from_stride};
    if (axis.extent == 1) continue;
    if (!axes.empty() && Continues(axis, axes.back())) {
      axes.back().extent *= axis.extent;
    } else {
      axes.push_back(axis);
    }
  }
  if (axes.empty()) axes.push_back(element);
  return axes;
}

// Calls `run` once, or for more axes than a kernel takes, once for each index of the outer ones.
// NOLINTNEXTLINE(misc-no-recursion): once for each axis, of which fewer than 64 can exceed 1.
absl::Status ForEachPiece(Conversion conversion, ConvertAddresses start,
                          std::span<const ConvertAxis> axes,
                          absl::FunctionRef<absl::Status(const ConvertParameters&)> run) {
  if (axes.size() > ConvertParameters::kMostAxes) {
    const ConvertAxis& outer = axes.back();
    for (uint64_t i = 0; i < outer.extent; ++i) {
      TG_RETURN_IF_ERROR(ForEachPiece(
          conversion, {start.to + i * outer.to_stride, start.from + i * outer.from_stride},
          axes.first(axes.size() - 1), run));
    }
    return absl::OkStatus();
  }
  ConvertParameters p = {.to = start.to, .from = start.from, .count = 1, .conversion = conversion};
  for (const ConvertAxis& axis : axes) {
    p.axes[p.rank++] = axis;
    p.count *= axis.extent;
  }
  return run(p);
}

void ConvertRows(const void* parameters) {
  const auto& p = *static_cast<const ConvertParameters*>(parameters);
  const ConvertAxis row = p.axes[0];
  const bool dense = Continues(row, ElementOf(p.conversion));
  for (uint64_t first = 0; first < p.count; first += row.extent) {
    const ConvertAddresses at = Locate(p, first);
    if (dense) {
      ConvertRun(p.conversion, at.to, at.from, row.extent);
      continue;
    }
    Visit(p.conversion, [&]<typename Op>(Op /*op*/) {
      for (uint64_t i = 0; i < row.extent; ++i) {
        ConvertOne<Op>(at.to + i * row.to_stride, at.from + i * row.from_stride);
      }
    });
  }
}

constexpr Kernel kConvert{"tg_convert", ConvertRows, kTensorKernelsImage};

}  // namespace

absl::StatusOr<Conversion> ChooseConversion(Dtype to, Dtype from) {
  using enum Conversion;
  if (to == from) {
    const int bits = BitWidth(to);
    if (bits <= 8) return kCopy1;
    if (bits == 16) return kCopy2;
    return bits == 32 ? kCopy4 : kCopy8;
  }
  if (from == Dtype::kF32 && to == Dtype::kF16) return kF32ToF16;
  if (from == Dtype::kF32 && to == Dtype::kBf16) return kF32ToBf16;
  if (from == Dtype::kF16 && to == Dtype::kF32) return kF16ToF32;
  if (from == Dtype::kF16 && to == Dtype::kBf16) return kF16ToBf16;
  if (from == Dtype::kBf16 && to == Dtype::kF32) return kBf16ToF32;
  if (from == Dtype::kBf16 && to == Dtype::kF16) return kBf16ToF16;
  return absl::InvalidArgumentError(absl::StrCat("cannot cast ", DtypeName(from), " to ",
                                                 DtypeName(to),
                                                 ": casts are among F32, F16 and BF16"));
}

void ConvertOnHost(const ConvertJob& job) {
  ForEachPiece(job.conversion, {job.to, job.from}, MergedAxes(job), [](const ConvertParameters& p) {
    ConvertRows(&p);
    return absl::OkStatus();
  }).IgnoreError();
}

absl::Status LaunchConvert(Backend& backend, StreamHandle stream, const ConvertJob& job) {
  const auto launch = [&](const ConvertParameters& p) {
    constexpr uint32_t kThreads = 256;
    constexpr uint64_t kMostBlocks = 4096;
    const auto blocks =
        static_cast<uint32_t>(std::min(p.count / kConvertedAtOnce / kThreads + 1, kMostBlocks));
    return backend.Launch(stream, kConvert, {.blocks = blocks, .threads_per_block = kThreads},
                          std::as_bytes(std::span(&p, 1)));
  };
  return ForEachPiece(job.conversion, {job.to, job.from}, MergedAxes(job), launch);
}

}  // namespace tidegate::internal
