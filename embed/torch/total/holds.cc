#include "tidegate/torch/total/holds.h"

#include <ATen/core/class_type.h>
#include <ATen/core/function.h>

#include <algorithm>
#include <utility>

namespace tidegate::pytorch::total {
namespace {

constexpr uint64_t kOperatorsOfALaunch = 64;
// So many addresses, taken with no operator since, may all be for the next launch.
constexpr size_t kArgumentsOfALaunch = 16;

}  // namespace

void Holds::Unpin(Buffer& buffer) {
  --buffer.pins;
  room_.List(buffer);
}

void Holds::Lend(Buffer& buffer, LoanTerm term) {
  room_.Unlist(buffer);
  buffer.state = Buffer::State::kDirty;
  ++buffer.writes;
  if (buffer.fixed) return;
  Loan loan = {buffer.shared_from_this(), operators_, term == LoanTerm::kStep};
  if (const auto old = std::ranges::find(loans_, loan.buffer, &Loan::buffer); old != loans_.end()) {
    loan.for_step = loan.for_step || old->for_step;
    lent_bytes_ -= buffer.size;
    loans_.erase(old);
  } else {
    ++buffer.pins;
  }
  buffer.fixed = term == LoanTerm::kForever;
  if (buffer.fixed) return;
  lent_bytes_ += buffer.size;
  loans_.push_back(std::move(loan));
}

void Holds::LendHome(Buffer& buffer) {
  room_.Unlist(buffer);
  buffer.home_lent_until = operators_ + kOperatorsOfALaunch;
  buffer.trail.needed = false;
  room_.List(buffer);
}

template <typename Predicate>
void Holds::EndLoansIf(Predicate predicate) {
  std::vector<std::shared_ptr<Buffer>> ended;
  std::erase_if(loans_, [&](const Loan& loan) {
    if (!predicate(loan)) return false;
    ended.push_back(loan.buffer);
    return true;
  });
  for (const std::shared_ptr<Buffer>& buffer : ended) {
    lent_bytes_ -= buffer->size;
    Unpin(*buffer);
  }
}

void Holds::EndStepLoans() {
  EndLoansIf([](const Loan& loan) { return loan.for_step; });
}

void Holds::Tick() {
  // A program may take an address for every launch, and then there are many loans to look at.
  constexpr uint64_t kOperatorsBetweenLooks = 8;
  if (++operators_ % kOperatorsBetweenLooks != 0) return;
  EndLoansIf([this](const Loan& loan) {
    return loan.buffer->state == Buffer::State::kDead ||
           (!loan.for_step && loan.made_at + kOperatorsOfALaunch < operators_);
  });
  // By then a wait holds the stream up little, if at all.
  constexpr uint64_t kOperatorsOfACollective = 256;
  const auto is_due = [this](const Collective& collective) {
    return collective.kept_work != nullptr &&
           collective.made_at + kOperatorsOfACollective < operators_;
  };
  while (std::ranges::any_of(collectives_, is_due) && !swapper_.supply().IsCapturing())
    WaitForCollective();
  for (size_t i = 0; i < collectives_.size();) {
    if (!collectives_[i].work.expired()) {
      ++i;
      continue;
    }
    const Collective ended = std::move(collectives_[i]);
    collectives_.erase(collectives_.begin() + static_cast<ptrdiff_t>(i));
    for (const std::shared_ptr<Buffer>& buffer : ended.buffers) Unpin(*buffer);
  }
}

void Holds::AddCollective(std::vector<std::shared_ptr<Buffer>> buffers, const c10::IValue& work,
                          bool waitable) {
  const c10::IValue& capsule = work.toObjectRef().getSlot(0);
  // Without one it is already ordered on the current stream. A capture has fixed its buffers.
  if (buffers.empty() || capsule.toCapsule() == nullptr || swapper_.supply().IsCapturing()) return;
  for (const std::shared_ptr<Buffer>& buffer : buffers) ++buffer->pins;
  Collective added = {std::move(buffers),
                      c10::weak_intrusive_ptr<torch::CustomClassHolder>(capsule.toCapsule()),
                      waitable && !swapper_.device().is_cpu() ? capsule.toCapsule() : nullptr,
                      work.toObjectRef().type(),
                      waitable,
                      operators_};
  // DDP keeps each bucket's Work until the next step, and would hold all gradients on the device.
  while (room_.is_short() && WaitForCollective()) {
  }
  collectives_.push_back(std::move(added));
}

bool Holds::WaitForCollective() {
  const auto oldest = std::ranges::find_if(collectives_, &Collective::waitable);
  if (oldest == collectives_.end()) return false;
  const Collective collective = std::move(*oldest);
  collectives_.erase(oldest);
  lock_.ReleasedFor([&] {
    const auto work = collective.work.lock();
    if (work == nullptr) return;
    const auto object =
        c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, collective.type), /*numSlots=*/1);
    object->setSlot(0, c10::IValue::make_capsule(work));
    const WithoutTheGil released;
    try {
      collective.type->getMethod("wait")({object});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its own caller gets that.
    }
  });
  for (const std::shared_ptr<Buffer>& buffer : collective.buffers) {
    // On a GPU it is this stream that has waited.
    if (buffer->block) swapper_.NoteStream(*buffer, swapper_.supply().CurrentStream());
    Unpin(*buffer);
  }
  return true;
}

bool Holds::EndOne() {
  if (WaitForCollective()) return true;
  if (loans_.empty()) return false;
  // A launch's borrower is the likelier to be done.
  auto loan = std::ranges::find_if(
      loans_, [this](const Loan& other) { return !other.for_step && other.made_at < operators_; });
  if (loan == loans_.end()) loan = loans_.begin();
  // A program that compares addresses must not get one twice.
  if (loan->made_at == operators_ && (loan->for_step || loans_.size() <= kArgumentsOfALaunch))
    return false;
  EndLoansIf([ended = loan->buffer](const Loan& other) { return other.buffer == ended; });
  return true;
}

}  // namespace tidegate::pytorch::total
