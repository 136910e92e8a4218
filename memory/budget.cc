#include "tidegate/memory/budget.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/budget_state.h"

namespace tidegate {

Budget::Budget(Bytes limit, Clock& clock)
    : ledger_(std::make_shared<internal::BudgetState>(std::min(limit, Bytes::Unlimited()), clock)) {
}

Bytes Budget::limit() const { return ledger_->process().valid() ? ledger_->limit() : Bytes(); }
Bytes Budget::used() const { return ledger_->process().valid() ? ledger_->used() : Bytes(); }
Bytes Budget::peak() const { return ledger_->process().valid() ? ledger_->peak() : Bytes(); }

absl::Status Budget::SetLimit(Bytes limit, absl::Duration timeout) {
  TG_RETURN_IF_ERROR(ledger_->process().Check());
  return ledger_->SetLimit(std::min(limit, Bytes::Unlimited()), timeout);
}

Budget::EvictorId Budget::AddEvictor(Evictor evictor) {
  return ledger_->process().valid() ? ledger_->AddEvictor(std::move(evictor)) : EvictorId();
}

void Budget::RemoveEvictor(EvictorId id) {
  if (ledger_->process().valid()) ledger_->RemoveEvictor(id);
}

}  // namespace tidegate
