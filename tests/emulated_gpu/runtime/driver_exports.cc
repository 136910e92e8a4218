// The ways in which PyTorch finds the driver's functions: by symbol, and through the runtime.

#include <map>
#include <string_view>
#include <utility>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"

namespace tidegate::emulated_gpu {
namespace {

CUresult Missing() {
  Unsupported("a driver function that was asked for by cudaGetDriverEntryPointByVersion");
  return CUDA_ERROR_NOT_SUPPORTED;
}

// The stand-in wants a context and a relaxed capture mode for the functions that map memory,
// because the library promises both. PyTorch's expandable segments provide neither.
template <typename Pointer, int kNumber>
class Lenient;

// The number tells apart two functions of one type.
template <typename... Arguments, int kNumber>
class Lenient<CUresult (*)(Arguments...), kNumber> {
 public:
  static std::pair<const std::string_view, void*> Entry(std::string_view name) {
    name_ = name;
    return {name, reinterpret_cast<void*>(&Call)};
  }

 private:
  static CUresult Call(Arguments... arguments) {
    const auto lock = fake_cuda::Lock(name_);
    if (const cudaError_t error = Prepare(Needs::kInit); error != cudaSuccess)
      return static_cast<CUresult>(error);
    ++Shared<fake_cuda::Driver>().functions.at(name_).calls;
    return reinterpret_cast<CUresult (*)(Arguments...)>(DriverBody(name_))(arguments...);
  }

  static inline std::string_view name_;
};

// Null for any other function.
void* LookupLenient(std::string_view name) {
#define EMULATED_LENIENT(name) Lenient<PFN_cu##name##_v10020, __COUNTER__>::Entry("cu" #name)
  const std::map<std::string_view, void*> functions = {
      EMULATED_LENIENT(MemAddressFree), EMULATED_LENIENT(MemAddressReserve),
      EMULATED_LENIENT(MemCreate),      EMULATED_LENIENT(MemMap),
      EMULATED_LENIENT(MemRelease),     EMULATED_LENIENT(MemSetAccess),
      EMULATED_LENIENT(MemUnmap),
  };
#undef EMULATED_LENIENT
  return functions.contains(name) ? functions.at(name) : nullptr;
}

// PyTorch asks for its whole table at once, so a function that is missing fails only if called.
void* Lookup(std::string_view name) {
  if (name.starts_with("cuLogs")) return nullptr;  // PyTorch 2.16 calls these unless they are null.
  const auto& functions = Shared<fake_cuda::Driver>().functions;
  const auto found = functions.find(name);
  return found == functions.end() ? reinterpret_cast<void*>(&Missing) : found->second.address;
}

}  // namespace

#define EMULATED_FORWARD(name, version) \
  reinterpret_cast<PFN_cu##name##_v##version>(Lookup("cu" #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, google-runtime-int): the
// toolkit's names are camelCase, and the types are its own.
extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned int /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  return Enter(__func__, Needs::kInit, [&] {
    *function = LookupLenient(name);
    if (*function == nullptr) *function = Lookup(name);
    if (status != nullptr) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
  });
}

// For NVIDIA's Python bindings, whose import must not initialise the driver. Null if it is missing.
void* TidegateEmulatedDriverFunction(const char* name) {  // NOLINT(misc-use-internal-linkage)
  if (void* const lenient = LookupLenient(name)) return lenient;
  void* const function = Lookup(name);
  return function == reinterpret_cast<void*>(&Missing) ? nullptr : function;
}

CUresult cuInit(unsigned int flags) { return EMULATED_FORWARD(Init, 2000)(flags); }
CUresult cuDriverGetVersion(int* version) {
  return EMULATED_FORWARD(DriverGetVersion, 2020)(version);
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return EMULATED_FORWARD(GetErrorString, 6000)(error, text);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return EMULATED_FORWARD(CtxGetCurrent, 4000)(context);
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return EMULATED_FORWARD(CtxSetCurrent, 4000)(context);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return EMULATED_FORWARD(DevicePrimaryCtxRetain, 7000)(context, device);
}

// PyTorch asks this in a forked child and at exit too, where the real driver returns an error.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int* flags, int* active) {
  const auto lock = fake_cuda::Lock(__func__);
  const cudaError_t error = Prepare(Needs::kInit);
  if (error != cudaSuccess) return static_cast<CUresult>(error);
  return EMULATED_DRIVER(DevicePrimaryCtxGetState, 7000)(device, flags, active);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name, google-runtime-int)

}  // namespace tidegate::emulated_gpu
