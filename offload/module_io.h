// Moves a module tree's values in from a provider, and out to a file.
//
// Each call blocks while it reads or writes files, and handles one tensor at a time. The calls work
// on any subtree, offloaded or not. An offloaded subtree must not be inside a Module::Call, and no
// tensor from its parameters' Get() or GetMutable() may be alive.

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
  // A parameter that the provider lacks is left as it is, even if it is not optional.
  bool partial = false;
  // Allows any cast among F32, F16 and BF16.
  bool convert = false;
};

// Checks every name, shape and dtype before it changes anything: kInvalidArgument lists each tensor
// that is wrong or missing. Tied weights need only one of their names. A parameter that is on the
// device keeps its address, and needs room for a second copy meanwhile.
absl::Status Load(Module& module, const TensorProvider& provider, Runtime& runtime,
                  const Stream& stream, const LoadOptions& options = {});

// In modules where lazy loading is on, LoadLazy() uploads the lazy parameters from their latest
// sources, and fails if a required one has no source. ReleaseLazy() frees their device memory and
// discards any changes, but never releases a parameter that has no source. Both skip offloaded
// parameters, which the offloader moves.
absl::Status LoadLazy(Module& module, Runtime& runtime, const Stream& stream);
void ReleaseLazy(Module& module);

// Writes each parameter and buffer that has a value or a source, as safetensors::Write() does. Tied
// weights are written once, under their first name. It refuses to replace a file from which
// offloaded or lazy parameters are read.
absl::Status Save(const Module& module, const std::string& path, const Stream& stream,
                  const safetensors::Metadata& metadata = {});

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_MODULE_IO_H_
