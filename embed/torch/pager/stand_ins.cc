#include "tidegate/torch/pager/stand_ins.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/loan.h"
#include "tidegate/torch/pager/partial.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

class StandIns {
 public:
  // The loan has one use for each storage in `memory`, which is null where none is to stand in.
  StandIns(const Call& call, const Loan& loan, std::span<const c10::Storage> memory) {
    for (c10::IValue& argument : call.arguments()) {
      if (!AnyPaged({&argument, 1})) continue;
      ReplaceTensors(argument, [&](const at::Tensor& tensor) {
        const auto* const paged = FindPaged(tensor);
        if (paged == nullptr) return tensor;
        const auto& uses = loan.uses();
        const c10::Storage& storage =
            memory[std::ranges::find(uses, *paged, &Loan::Use::paged) - uses.begin()];
        return storage ? For(tensor, storage) : tensor;
      });
    }
  }

  // An operator that works in place returns its own argument, and may have resized it.
  void Restore(std::span<c10::IValue> results) const {
    for (c10::IValue& result : results) {
      ReplaceTensors(result, [&](const at::Tensor& tensor) {
        for (const auto& [original, stand_in] : pairs_) {
          if (!stand_in.is_same(tensor)) continue;
          if (stand_in.sizes() != original.sizes()) CopyGeometry(stand_in, original);
          return original;
        }
        return tensor;
      });
    }
  }

 private:
  static void CopyGeometry(const at::Tensor& from, const at::Tensor& to) {
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                    from.storage_offset());
  }

  at::Tensor For(const at::Tensor& tensor, c10::Storage storage) {
    for (const auto& [original, stand_in] : pairs_) {
      if (original.is_same(tensor)) return stand_in;
    }
    at::Tensor stand_in = at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), tensor.key_set(), tensor.dtype());
    CopyGeometry(tensor, stand_in);
    // Some kernels choose their algorithm by it.
    if (tensor.requires_grad()) stand_in.set_requires_grad(true);
    pairs_.emplace_back(tensor, stand_in);
    return stand_in;
  }

  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 4> pairs_;
};

void AddOperands(const Call& call, Loan& loan, bool writes_all) {
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      if (const auto* const paged = FindPaged(tensor))
        loan.Add(*paged, writes_all || Writes(call, i), SliceRead(call, tensor, **paged));
    });
  }
}

// A custom operator with no formula of its own leaves autograd to the operators that it calls. They
// need the real tensors, and page those themselves.
bool RecordsInnerOperators(const Call& call) {
  if (!c10::GradMode::is_enabled() || call.op.schema().name().starts_with("aten::") ||
      c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality))
    return false;
  bool any = false;
  for (const c10::IValue& argument : call.arguments()) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      any = any || (FindPaged(tensor) && tensor.requires_grad());
    });
  }
  return any;
}

at::Tensor BytesOf(const std::shared_ptr<PagedStorage>& paged) {
  c10::Storage storage = BorrowedStorage(nullptr, 0, paged->pager()->device());
  Link(*storage.unsafeGetStorageImpl(), paged);
  return pytorch::BytesOf(std::move(storage));
}

// A table or a stack of experts can be larger than the budget. All of it then moves through host
// memory.
bool CanBeLeased(const PagedStorage& paged) {
  const std::shared_ptr<const Contents> contents = paged.contents();
  return contents->pager().CanHold(Footprint({{contents}}));
}

c10::Storage CopyToTemporary(const std::shared_ptr<PagedStorage>& paged) {
  const at::Tensor bytes = BytesOf(paged);
  if (CanBeLeased(*paged)) return bytes.clone().storage();
  const at::Tensor host = bytes.new_empty(bytes.sizes(), at::TensorOptions(c10::kCPU));
  const uint64_t only_row = 0;
  TORCH_CHECK(paged->ReadRows(paged->size(), {&only_row, 1}, host.mutable_data_ptr()),
              "Tidegate: \"", paged->contents()->name(), "\" is being written by another thread");
  return host.to(bytes.device()).storage();
}

void CopyFromTemporary(const std::shared_ptr<PagedStorage>& paged, const c10::Storage& temporary) {
  if (CanBeLeased(*paged)) {
    BytesOf(paged).copy_(pytorch::BytesOf(temporary));
    return;
  }
  const at::Tensor host = pytorch::BytesOf(temporary).cpu();
  const std::shared_ptr<const Contents> contents = paged->ContentsToLease(/*writes=*/true);
  Check(tg_offloader_write(contents->pager().offloader(), *contents->id(), host.const_data_ptr(),
                           paged->size()));
}

}  // namespace

void RunOnDeviceCopies(const Call& call) {
  if (RecordsInnerOperators(call)) {
    call.RunKernel();
    return;
  }
  Loan loan;
  AddOperands(call, loan, /*writes_all=*/false);
  if (!loan.Open()) {
    RunOnTemporaries(call);
    return;
  }
  c10::SmallVector<c10::Storage, 4> memory;
  for (const Loan::Use& use : loan.uses()) {
    memory.push_back(use.at_home ? c10::Storage()
                                 : BorrowedStorage(use.address, use.paged->size(),
                                                   use.paged->pager()->device()));
  }
  // A stand-in can outlive the call, in an undeclared view or in a traceback. It is then paged too.
  const auto relink = c10::make_scope_exit([&] {
    for (size_t i = 0; i < memory.size(); ++i) {
      if (memory[i] && memory[i].use_count() > 1)
        Link(*memory[i].unsafeGetStorageImpl(), loan.uses()[i].paged);
    }
  });
  const StandIns stand_ins(call, loan, memory);
  call.RunKernel();
  stand_ins.Restore(call.results());
}

void RunOnTemporaries(const Call& call, bool writes_all, const std::function<void()>& finish) {
  Loan unopened;
  AddOperands(call, unopened, writes_all);
  std::vector<c10::Storage> memory;
  for (const Loan::Use& use : unopened.uses()) memory.push_back(CopyToTemporary(use.paged));
  const StandIns stand_ins(call, unopened, memory);
  call.RunKernel();
  finish();
  for (size_t i = 0; i < memory.size(); ++i) {
    const Loan::Use& use = unopened.uses()[i];
    if (use.written) CopyFromTemporary(use.paged, memory[i]);
  }
  stand_ins.Restore(call.results());
}

}  // namespace tidegate::pytorch
