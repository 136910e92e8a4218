#include "tidegate/torch/pager/loan.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "tidegate/torch/errors.h"

namespace tidegate::pytorch {

Loan::~Loan() {
  for (const Use& use : uses_) {
    if (use.at_home && !use.paged->pager()->inherited()) use.paged->EndWorkAtHome();
  }
}

size_t Loan::Add(const std::shared_ptr<PagedStorage>& paged, bool written,
                 std::optional<size_t> slice) {
  auto* use = std::ranges::find(uses_, paged, &Use::paged);
  if (use == uses_.end()) use = &uses_.emplace_back(Use{.paged = paged, .slice = slice});
  use->written = use->written || written;
  if (use->written || use->slice != slice) use->slice.reset();
  return use - uses_.begin();
}

bool Loan::OpenInPlace() {
  for (Use& use : uses_) {
    if (use.paged->pager()->on_host()) UseAtHome(use);
  }
  return Open();
}

bool Loan::Open() {
  struct Wanted {
    Pager* pager;
    Use* use;
    std::shared_ptr<const Contents> contents;
  };
  c10::SmallVector<Wanted, 4> wanted;
  for (Use& use : uses_) {
    if (use.at_home) continue;
    const Pager& pager = *use.paged->pager();
    TORCH_CHECK(pager.on_host() || !pager.inherited(),
                "Tidegate: a forked process cannot use a model that is offloaded to a GPU");
    const bool stays = pager.on_host() && (use.written || pager.inherited() || pager.retired());
    if (auto contents = stays ? nullptr : use.paged->ContentsToLease(use.written, use.slice)) {
      wanted.push_back({&contents->pager(), &use, std::move(contents)});
    } else {
      UseAtHome(use);
    }
  }
  // All threads take pagers in one order, so none waits for room that a waiting one holds.
  std::ranges::sort(wanted, std::less(), &Wanted::pager);

  for (auto* first = wanted.begin(); first != wanted.end();) {
    Pager& pager = *first->pager;
    Members members;
    auto* last = first;
    for (; last != wanted.end() && last->pager == &pager; ++last)
      members.push_back({last->contents, last->use->written});
    std::optional<Lease> lease = pager.Acquire(members);
    if (!lease && !pager.on_host()) {
      leases_.clear();
      return false;
    }
    for (; first != last; ++first) {
      if (lease) {
        first->use->address = lease->AddressOf(*first->contents) - first->contents->offset();
      } else {
        UseAtHome(*first->use);
      }
    }
    if (lease) leases_.push_back(*std::move(lease));
  }
  return true;
}

void Loan::UseAtHome(Use& use) {
  Check(tg_home_check(use.paged->host_address()));
  Pager& pager = *use.paged->pager();
  use.at_home = true;
  if (pager.inherited()) return;
  use.paged->BeginWorkAtHome();
  pager.recent_homes().Touch(use.paged);
}

}  // namespace tidegate::pytorch
