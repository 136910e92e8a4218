#include "tidegate/torch/total/pieces.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/narrowing.h"
#include "tidegate/torch/total/operation.h"

namespace tidegate::pytorch::total {
namespace {

// Starting a transfer and learning of its end take about as long as moving this much more.
constexpr size_t kCostOfATransfer = size_t{128} << 10;

bool IsFarCheaper(size_t transfers, size_t bytes, const at::Tensor& weight) {
  return (transfers * kCostOfATransfer) + bytes <= weight.storage().nbytes() / 2;
}

// Null unless the tensor is over a weight whose home is current and undisturbed, and that has no
// room to come back to. REQUIRES: the total's lock.
std::shared_ptr<Buffer> FindStranded(Total& total, const at::Tensor& tensor) {
  std::shared_ptr<Buffer> buffer =
      total.swapper().Find(*tensor.storage().unsafeGetStorageImpl(), /*attach=*/false);
  if (buffer == nullptr || buffer->model == nullptr || buffer->block || buffer->pins > 0 ||
      buffer->deferred != nullptr || total.swapper().supply().IsCapturing())
    return nullptr;
  const Model& model = *buffer->model;
  const bool fits =
      buffer->size <= total.room().spare() && model.resident + buffer->size <= model.budget;
  return fits ? nullptr : buffer;
}

// The total under which the tensor is a large weight that is stranded, or null.
Total* TotalThatStrands(const at::Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized() ||
      !tensor.has_storage() || !Operation::MayAttach())
    return nullptr;
  Total* const total = Total::Of(tensor.device());
  if (total == nullptr || !total->is_counting() || !IsFarCheaper(1, 0, tensor)) return nullptr;
  const std::scoped_lock lock(total->lock());
  return FindStranded(*total, tensor) != nullptr ? total : nullptr;
}

// Fills `to` with these bytes of the weight's storage, one piece after another. Returns false if
// the weight is no longer stranded.
bool ReadPieces(Total& total, const at::Tensor& weight, std::span<const ByteRange> pieces,
                const at::Tensor& to) {
  Operation operation("reading part of a weight", /*op=*/0);
  operation.Add(*to.storage().unsafeGetStorageImpl(), Access::kWrite);
  operation.Begin();
  auto* memory = static_cast<std::byte*>(to.mutable_data_ptr());
  const std::scoped_lock lock(total.lock());
  const std::shared_ptr<Buffer> buffer = FindStranded(total, weight);
  if (buffer == nullptr) return false;
  Swapper& swapper = total.swapper();
  Check(Swapper::TakeWrites(*buffer));
  // Nothing may load the whole meanwhile, and it is not to be loaded ahead for this use again.
  total.room().Unlist(*buffer);
  ++buffer->pins;
  buffer->trail.needed = false;
  const auto unpin = c10::make_scope_exit([&] {
    --buffer->pins;
    total.room().List(*buffer);
  });
  tg_stream stream = swapper.supply().CurrentStream();
  // A slot's copies run one after another anyway.
  for (const ByteRange& piece : pieces) {
    swapper.LoadPiece(*buffer, piece.start, memory, piece.size);
    Check(total.lock().ReleasedFor(
        [&] { return tg_slot_wait(buffer->slot.get(), swapper.OrHost(stream)); }));
    memory += piece.size;
  }
  operation.End();
  return true;
}

// Replaces each operand that is a small view of a stranded weight with a copy.
void CopyViews(const Call& call) {
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor()) continue;
    const at::Tensor view = arguments[i].toTensor();
    Total* const total = view.defined() ? TotalThatStrands(view) : nullptr;
    if (total == nullptr || Writes(call, i)) continue;
    const ByteRange range = RangeOf(view);
    // A third is most likely a dense weight's query, key or value, and those are all used.
    if (range.size == 0 || !IsFarCheaper(1, 3 * range.size / 2, view)) continue;
    const size_t head = range.start % kPieceAlignment;
    const ByteRange piece = {range.start - head, range.size + head};
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const at::Tensor copy = view.new_empty({static_cast<int64_t>(piece.size / view.itemsize())});
    if (ReadPieces(*total, view, {&piece, 1}, copy))
      arguments[i] = copy.as_strided(view.sizes(), view.strides(), head / view.itemsize());
  }
}

at::Tensor ReadRows(Total& total, const at::Tensor& source, std::span<const int64_t> rows) {
  const size_t row_size = source.nbytes() / source.size(0);
  std::vector<ByteRange> runs;
  for (const int64_t row : rows) {
    const size_t start = RangeOf(source).start + (row * row_size);
    if (runs.empty() || runs.back().end() != start) runs.push_back({start, 0});
    runs.back().size += row_size;
  }
  if (!IsFarCheaper(runs.size(), rows.size() * row_size, source)) return {};
  const at::Tensor chosen = NewRows(source, rows.size(), source.device());
  return ReadPieces(total, source, runs, chosen) ? chosen : at::Tensor();
}

}  // namespace

void RunProductInPieces(const Call& call, Next next) {
  NarrowEmptyProduct(call, [](const at::Tensor& t) { return TotalThatStrands(t) != nullptr; });
  CopyViews(call);
  RunResident(call, next);
}

void RunGroupsInPieces(const Call& call, Next next) {
  const at::Tensor weights = call.arguments()[1].toTensor();
  const Groups groups = TotalThatStrands(weights) != nullptr ? GroupsOf(call) : Groups();
  if (groups.numbers.empty()) {
    RunResident(call, next);
    return;
  }
  MultiplyByGroup(call, groups, [=](const Call& group) {
    CopyViews(group);
    RunResident(group, next);
  });
}

void RunSelectionInPieces(const Call& call, Next next) {
  const at::Tensor source = call.arguments()[0].toTensor();
  if (Total* const total = TotalThatStrands(source))
    NarrowSelection(call, [&](auto rows) { return ReadRows(*total, source, rows); });
  RunResident(call, next);
}

}  // namespace tidegate::pytorch::total
