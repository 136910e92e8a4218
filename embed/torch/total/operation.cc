#include "tidegate/torch/total/operation.h"

#include <algorithm>
#include <utility>

#include "tidegate/torch/python.h"
#include "tidegate/torch/total/phase.h"

namespace tidegate::pytorch::total {
namespace {

thread_local Operation* outermost = nullptr;
// Whether the outermost one's kernel may be running.
thread_local bool in_kernel = false;

// Others belong to a kernel's parallel loop or to a collective, and their timing varies.
bool IsProgramsThread() {
  thread_local bool known = false;
  return known = known || IsPythonThread() || InBackwardPass();
}

}  // namespace

Operation::Operation(std::string_view name, uint64_t op, bool counted) : name_(name) {
  if (!MayAttach()) return;
  moment_ = {op, counted};
  // Work that was deferred runs before the kernel of the operator that needs it.
  outer_ = std::exchange(outermost, this);
}

Operation::~Operation() {
  Finish(/*succeeded=*/false);
  if (!is_outermost()) return;
  outermost = outer_;
  in_kernel = false;
}

Operation* Operation::current() { return outermost; }

std::string Operation::NameOfCurrent() {
  return outermost != nullptr ? outermost->name() : "this use";
}

bool Operation::MayAttach() { return !in_kernel && IsProgramsThread(); }

void Operation::NoteAllocation(ptrdiff_t size) {
  if (outermost == nullptr) return;
  outermost->allocated_ += size;
  outermost->peak_allocated_ = std::max(outermost->peak_allocated_, outermost->allocated_);
}

Operation::Part& Operation::PartOf(Total& total) {
  auto* const part = std::ranges::find(parts_, &total, &Part::total);
  return part != parts_.end() ? *part : parts_.emplace_back(Part{&total});
}

Operation::Part* Operation::PartOf(const c10::StorageImpl& storage) {
  Total* const total = Total::Of(storage.device());
  if (total == nullptr) return nullptr;
  // The forecast counts operators whatever their tensors' sizes, which vary from step to step.
  Part& part = PartOf(*total);
  const std::optional<int64_t> size = storage.sym_nbytes().maybe_as_int();
  return size && std::cmp_greater_equal(*size, kSmallestMovable) ? &part : nullptr;
}

void Operation::Add(c10::StorageImpl& storage, Access access) {
  Part* const part = PartOf(storage);
  if (part == nullptr) return;
  auto* const known = std::ranges::find(part->added, &storage, &Operand::storage);
  if (known == part->added.end()) {
    part->added.push_back({&storage, access});
  } else if (known->access != access) {
    known->access = Access::kWrite;
  }
}

bool Operation::IsLarge() const {
  return std::ranges::any_of(parts_, [](const Part& part) {
    size_t bytes = 0;
    for (const Operand& operand : part.added) bytes += operand.storage->nbytes();
    return bytes > part.total->limit() / 8;
  });
}

void Operation::Begin() {
  if (is_outermost()) in_kernel = false;
  for (Part& part : parts_) {
    if (part.added.empty() && (moment_.op == 0 || !part.total->is_counting())) continue;
    if (is_outermost() && !std::exchange(part.begun, true)) part.total->BeginOperator();
    part.total->Pin({part.added.begin(), part.added.end()}, moment_, part.pinned);
    part.added.clear();
  }
  if (is_outermost()) in_kernel = true;
}

void Operation::AddResult(c10::StorageImpl& storage) {
  if (Part* const part = is_outermost() ? PartOf(storage) : nullptr)
    part->results.push_back(&storage);
}

void Operation::End() { Finish(/*succeeded=*/true); }

void Operation::Finish(bool succeeded) {
  for (Part& part : parts_) {
    size_t bytes = peak_allocated_;
    for (const PinnedBuffer& one : part.pinned)
      bytes += one.access != Access::kNone ? one.buffer->size : 0;
    if (!succeeded) part.results.clear();
    if (!part.pinned.empty() || !part.results.empty()) {
      part.total->Unpin(part.pinned, {part.results.begin(), part.results.end()}, moment_,
                        succeeded);
    }
    if (part.begun) part.total->EndOperator(bytes);
  }
  parts_.clear();
}

void Operation::ForEachPart(const std::function<void(Total&, const PinnedBuffers&)>& visit) const {
  for (const Part& part : parts_) visit(*part.total, part.pinned);
}

size_t Operation::BytesStillToMake() const {
  const size_t results = estimate_ ? estimate_() : 0;
  return results - std::min<size_t>(results, std::max<ptrdiff_t>(allocated_, 0));
}

size_t Operation::BytesAway() const {
  size_t bytes = 0;
  for (const Part& part : parts_) {
    for (const PinnedBuffer& one : part.pinned)
      bytes += one.buffer->block || one.access == Access::kNone ? 0 : one.buffer->size;
  }
  return bytes;
}

size_t Operation::BytesAwayOf(const Model& model, const Buffer& buffer) {
  size_t bytes = buffer.size;
  if (outermost == nullptr) return bytes;
  for (const Part& part : outermost->parts_) {
    for (const PinnedBuffer& one : part.pinned) {
      const Buffer& other = *one.buffer;
      bytes += &other != &buffer && !other.block && other.model.get() == &model ? other.size : 0;
    }
  }
  return bytes;
}

size_t Operation::CountTensors() const {
  size_t count = 1;
  for (const Part& part : parts_) count += part.pinned.size();
  return count;
}

}  // namespace tidegate::pytorch::total
