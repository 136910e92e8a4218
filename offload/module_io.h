// Moves a module tree's values in from a provider, and out to a file.
//
// Each call blocks while it reads or writes files, and goes one tensor at a time. They work on any
// subtree, offloaded or not; an offloaded one may not be in a call, nor have a tensor lent out.

#ifndef TIDEGATE_OFFLOAD_MODULE_IO_H_
#define TIDEGATE_OFFLOAD_MODULE_IO_H_

#include <string>

#include "absl/status/status.h"
#include "tidegate/offload/module.h"
#include "tidegate/offload/safetensors_writer.h"
#include "tidegate/offload/tensor_provider.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate {

struct LoadOptions {
  // What the provider lacks is left as it is, even if it is required.
  bool partial = false;
  // Allows any cast among F32, F16 and BF16.
  bool convert = false;
};

// Checks every name, shape and dtype before it changes anything: kInvalidArgument lists each tensor
// that is wrong or missing. Tied weights need only one of their names. A parameter that is on the
// device keeps its address, and needs room for a second copy meanwhile.
absl::Status Load(Module& module, const TensorProvider& provider, Runtime& runtime,
                  const Stream& stream, const LoadOptions& options = {});

// Where lazy loading is on, these bring lazy parameters to the device from their latest sources,
// and give that memory back, with any changes. It is an error if a required one has no source; one
// with no source is never released. Offloaded ones come and go by themselves, and are left alone.
absl::Status LoadLazy(Module& module, Runtime& runtime, const Stream& stream);
void ReleaseLazy(Module& module);

// Writes each parameter and buffer that has a value or a source, as safetensors::Write() does. Tied
// weights are written once, under their first name. It refuses to replace a file from which
// offloaded or lazy parameters are read.
absl::Status Save(const Module& module, const std::string& path, const Stream& stream,
                  const safetensors::Metadata& metadata = {});

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_MODULE_IO_H_
