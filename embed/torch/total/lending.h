// What a total does for code that takes a storage's address, and so is no operator. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_LENDING_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_LENDING_H_

#include <c10/core/StorageImpl.h>

#include <array>
#include <cstdint>

#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

// The address is valid for as long as holds.h says. It is null if the storage is no buffer.
void* Lend(Total& total, c10::StorageImpl& storage, LoanTerm term);

// Call it before pinning a storage for an array. On the CPU, once much is pinned, the storage is
// sent home and the array is over that, so that a program may keep any number of arrays.
void PrepareExport(Total& total, c10::StorageImpl& storage);

// Stays the same only if the contents do, by whatever route. Zeros if that cannot be told.
std::array<uint64_t, 2> VersionOf(Total& total, c10::StorageImpl& storage);

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_LENDING_H_
