// Handles to a backend's streams and events. A handle does not own what it names.

#ifndef TIDEGATE_DEVICE_HANDLES_H_
#define TIDEGATE_DEVICE_HANDLES_H_

namespace tidegate {

struct StreamHandle {
  // On CUDA this is the CUstream, which is also the cudaStream_t.
  void* native = nullptr;
  int device = 0;

  friend bool operator==(StreamHandle, StreamHandle) = default;
};

struct EventHandle {
  void* native = nullptr;
  int device = 0;

  friend bool operator==(EventHandle, EventHandle) = default;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_HANDLES_H_
