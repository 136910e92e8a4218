#include "tidegate/torch/pager/pager.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/python.h"

namespace tidegate::pytorch {
namespace {

// How many forks lie between the process that made the first pager and this one.
uint64_t Forks() {
  static std::atomic<uint64_t> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks.load(std::memory_order_relaxed);
}

thread_local std::map<const Pager*, size_t> shortfalls;

size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

Pager::Pager(Setup setup)
    : setup_(std::move(setup)), forks_at_birth_(Forks()), budget_(setup_.budget) {
  tg_offload_options options = {};
  options.struct_size = sizeof(options);
  options.budget = setup_.budget;
  options.granule = setup_.granule;
  options.pinned_limit = setup_.pinned_limit;
  options.cache_files = setup_.pinned_limit > 0 ? 1 : 0;
  options.homes = homes();
  Check(tg_offloader_open(setup_.runtime.get(), &options, &offloader_));
}

Pager::~Pager() { tg_offloader_close(offloader_); }

bool Pager::inherited() const { return Forks() != forks_at_birth_; }

std::shared_ptr<Pager> Pager::ScratchPager() {
  const MutexLock lock(mu_);
  if (scratch_ != nullptr) return scratch_;
  Setup setup = setup_;
  setup.budget = setup.granule;
  setup.elastic = true;
  const auto scratch = std::make_shared<Pager>(std::move(setup));
  // With an order that has none of its storages, it keeps none resident and loads none on a guess.
  tg_unit nothing = 0;
  Check(tg_offloader_add_unit(scratch->offloader(), "nothing", nullptr, 0, nullptr, 0, &nothing));
  Check(tg_offloader_set_order(scratch->offloader(), &nothing, nullptr, 1));
  return scratch_ = scratch;
}

std::shared_ptr<Pager> Pager::ScratchPagerIfAny() const {
  const MutexLock lock(mu_);
  return scratch_;
}

void Pager::SetBudget(size_t budget) {
  Check(tg_offloader_set_budget(offloader_, budget));
  budget_ = budget;
}

bool Pager::CanHold(size_t footprint) const {
  return setup_.elastic || RoundUp(footprint, setup_.granule) <= budget_;
}

std::optional<Lease> Pager::Acquire(const Members& members) {
  std::shared_ptr<const Unit> unit = units_.Find(members);
  const size_t size = unit != nullptr ? unit->footprint() : Footprint(members);
  if (setup_.elastic) {
    // Twice that, so that the next operator's loads run beside this one's write-backs.
    const size_t wanted = RoundUp(2 * size + exposed_, setup_.granule);
    const MutexLock lock(mu_);
    if (wanted > budget_) SetBudget(wanted);
  } else if (!CanHold(size)) {
    NoteShortfall(size);
    return std::nullopt;
  }
  if (unit == nullptr) unit = units_.Add(members);

  void* stream = nullptr;
  TORCH_CHECK(on_host() || setup_.current_stream(device().index(), &stream) == 0,
              "Tidegate: PyTorch has no current stream on ", device());
  tg_lease* lease = nullptr;
  const tg_status status = [&] {
    const WithoutTheGil released;
    return on_host() ? tg_lease_open_on_host(offloader_, unit->id(), TG_READ, &lease)
                     : tg_lease_open(offloader_, unit->id(), stream, TG_READ, &lease);
  }();
  if (status == TG_OUT_OF_MEMORY && RoundUp(size + exposed_, setup_.granule) > budget_)
    NoteShortfall(size + exposed_);
  Check(status);
  return Lease(lease, std::move(unit));
}

void Pager::NoteShortfall(size_t needed) {
  if (!in_model_call) return;
  size_t& shortfall = shortfalls[this];
  shortfall = std::max(shortfall, RoundUp(needed, setup_.granule));
}

size_t Pager::TakeShortfall() {
  const auto noted = shortfalls.extract(this);
  return noted ? noted.mapped() : 0;
}

}  // namespace tidegate::pytorch
