#include "tidegate/memory/budget.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/budget_state.h"

namespace tidegate {

Budget::Budget(Bytes limit, Clock& clock)
    : state_(std::make_shared<internal::BudgetState>(std::min(limit, Bytes::Unlimited()), clock)) {}

Bytes Budget::limit() const { return state_->process().valid() ? state_->limit() : Bytes(); }
Bytes Budget::used() const { return state_->process().valid() ? state_->used() : Bytes(); }
Bytes Budget::peak() const { return state_->process().valid() ? state_->peak() : Bytes(); }
Bytes Budget::releasable() const {
  return state_->process().valid() ? state_->Releasable() : Bytes();
}

absl::Status Budget::SetLimit(Bytes limit, absl::Duration timeout) {
  TG_RETURN_IF_ERROR(state_->process().Check());
  return state_->SetLimit(std::min(limit, Bytes::Unlimited()), timeout);
}

Budget::EvictorId Budget::AddEvictor(Evictor evictor) {
  return state_->process().valid() ? state_->AddEvictor(std::move(evictor)) : EvictorId();
}

void Budget::RemoveEvictor(EvictorId id) {
  if (state_->process().valid()) state_->RemoveEvictor(id);
}

}  // namespace tidegate
