// Tensors that are shared with other frameworks by DLPack 1.x, without a copy. It is C99, and
// follows the rules at the top of tidegate.h.
//
// DLPack orders a tensor's first use after its producer, but says nothing of its last: a deleter is
// called while kernels are still queued. So each tensor here has a stream on which you use it, each
// export has its consumer's, and the memory goes back only after the work on them all.
//
// Streams   Each must exist, or have been retired, until the tensor is closed and its exports are
//           deleted. CUDA's per-thread stream is refused: a deleter's thread could not reach it.
// Deleters  Ours may be called on any thread, after the runtime was closed, and during exit, but
//           not by work that runs on a stream. They do not wait for work. A producer's is called by
//           whoever lets go last if the work is known to be complete, and otherwise as a callback.
//           It is never called if a stream has failed, or during exit.

#ifndef TIDEGATE_EMBED_ADAPTERS_DLPACK_H_
#define TIDEGATE_EMBED_ADAPTERS_DLPACK_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C.

#include <dlpack/dlpack.h>
#include <stdint.h>

#include "tidegate/tidegate.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tg_dlpack tg_dlpack;

// A compact row-major tensor from the pool, for work submitted to `stream` from now on. Its device
// is kDLCPU if the processor can reach it, kDLCUDA on CUDA, and otherwise kDLExtDev. Its memory
// stays valid after the runtime is closed.
tg_status tg_dlpack_allocate(tg_runtime* runtime, DLDataType type, int32_t ndim,
                             const int64_t* shape, tg_stream stream, tg_dlpack** tensor);

// Takes a tensor in host memory or on the stream's device. Its producer must have made it ready on
// `stream`, as `__dlpack__(stream=...)` does. After an error it is still yours to delete.
tg_status tg_dlpack_import(tg_runtime* runtime, DLManagedTensorVersioned* managed, tg_stream stream,
                           tg_dlpack** tensor);
tg_status tg_dlpack_import_legacy(tg_runtime* runtime, DLManagedTensor* managed, tg_stream stream,
                                  tg_dlpack** tensor);

// The view always has strides, and is valid until the tensor is closed. `flags`, unless null, gets
// the DLPACK_FLAG_BITMASK_* values: check it before you write.
tg_status tg_dlpack_view(tg_dlpack* tensor, DLTensor* view, uint64_t* flags);

// A consumer is what `__dlpack__` is given as `stream`: a native stream, or one of these.
enum {
  // Python's None. For a tensor on CUDA it is the legacy default stream. Otherwise it is the host,
  // and the export blocks until the tensor's stream has done the work submitted so far.
  TG_DLPACK_DEFAULT = 0,
  // The consumer orders its own work, and works on the tensor's stream or ends before it deletes.
  TG_DLPACK_NO_WAIT = -1
};

// Makes the consumer follow the work submitted to the tensor's stream so far. A tensor may be
// exported any number of times. The older struct cannot say that a tensor is read-only or padded,
// so such a one is refused.
tg_status tg_dlpack_export(tg_dlpack* tensor, intptr_t consumer,
                           DLManagedTensorVersioned** managed);
tg_status tg_dlpack_export_legacy(tg_dlpack* tensor, intptr_t consumer, DLManagedTensor** managed);

// Call it once your work on the tensor is submitted. It does not wait, and exports stay valid.
tg_status tg_dlpack_close(tg_dlpack* tensor);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*,readability-identifier-naming)

#endif  // TIDEGATE_EMBED_ADAPTERS_DLPACK_H_
