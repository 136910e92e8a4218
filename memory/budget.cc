#include "tidegate/memory/budget.h"

#include <algorithm>
#include <utility>

#include "tidegate/memory/internal/ledger.h"

namespace tidegate {

Budget::Budget(Bytes limit, Clock& clock)
    : ledger_(std::make_shared<internal::Ledger>(std::min(limit, Bytes::Unlimited()), clock)) {}

Bytes Budget::limit() const { return ledger_->limit(); }
Bytes Budget::used() const { return ledger_->used(); }
Bytes Budget::peak() const { return ledger_->peak(); }

absl::Status Budget::SetLimit(Bytes limit, absl::Duration timeout) {
  return ledger_->SetLimit(std::min(limit, Bytes::Unlimited()), timeout);
}

Budget::EvictorId Budget::AddEvictor(Evictor evictor) {
  return ledger_->AddEvictor(std::move(evictor));
}

void Budget::RemoveEvictor(EvictorId id) { ledger_->RemoveEvictor(id); }

}  // namespace tidegate
