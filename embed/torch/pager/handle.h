// Lets an empty storage own a C++ object for Python. PyTorch then frees that without running Python
// code, which would swallow a Ctrl-C.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_HANDLE_H_
#define TIDEGATE_EMBED_TORCH_PAGER_HANDLE_H_

#include <c10/core/StorageImpl.h>

#include <memory>

namespace tidegate::pytorch {

// The storage's data pointer becomes `address`.
template <typename T>
void Own(c10::StorageImpl* handle, std::unique_ptr<T> owned, void* address = nullptr) {
  const c10::DeleterFnPtr deleter = [](void* same) { delete static_cast<T*>(same); };
  handle->set_data_ptr_noswap({address, owned.release(), deleter, handle->device()});
}

template <typename T>
T& OwnedBy(c10::StorageImpl* handle) {
  return *static_cast<T*>(handle->data_ptr().get_context());
}

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_HANDLE_H_
