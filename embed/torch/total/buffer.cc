#include "tidegate/torch/total/buffer.h"

#include <algorithm>

namespace tidegate::pytorch::total {

void Ledger::Add(const Buffer& buffer) {
  const size_t resident = buffer.block ? buffer.size : 0;
  for (Entry* entry : {&of(buffer.kind), &all_}) {
    entry->bytes += buffer.size;
    entry->resident += resident;
    entry->peak_resident = std::max(entry->peak_resident, entry->resident);
  }
  peak_bytes_ = std::max(peak_bytes_, all_.bytes);
  if (Model* const model = buffer.model.get()) {
    model->resident += resident;
    model->peak_resident = std::max(model->peak_resident, model->resident);
  }
}

void Ledger::Remove(const Buffer& buffer) {
  const size_t resident = buffer.block ? buffer.size : 0;
  for (Entry* entry : {&of(buffer.kind), &all_}) {
    entry->bytes -= buffer.size;
    entry->resident -= resident;
  }
  if (buffer.model != nullptr) buffer.model->resident -= resident;
}

void Ledger::Reset() {
  for (Entry& entry : kinds_) entry = {entry.bytes, entry.resident, entry.resident};
  peak_bytes_ = all_.bytes;
}

}  // namespace tidegate::pytorch::total
