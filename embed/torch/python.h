// The little that the extension needs of Python's interpreter.

#ifndef TIDEGATE_EMBED_TORCH_PYTHON_H_
#define TIDEGATE_EMBED_TORCH_PYTHON_H_

namespace tidegate::pytorch {

// The extension is built without Python's headers, and finds these in the interpreter.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] int PyGILState_Check();
[[gnu::weak, gnu::visibility("default")]] void* PyGILState_GetThisThreadState();
[[gnu::weak, gnu::visibility("default")]] void* PyEval_SaveThread();
[[gnu::weak, gnu::visibility("default")]] void PyEval_RestoreThread(void* state);
}

inline bool IsPythonThread() {
  return PyGILState_GetThisThreadState != nullptr && PyGILState_GetThisThreadState() != nullptr;
}

// For a wait. A few of PyTorch's functions keep the GIL while they run an operator, and the thread
// that is being waited for may need it.
class WithoutTheGil {
 public:
  WithoutTheGil()
      : state_(IsPythonThread() && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr) {}
  WithoutTheGil(const WithoutTheGil&) = delete;
  WithoutTheGil& operator=(const WithoutTheGil&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): Python ends a daemon thread here, by unwinding.
  ~WithoutTheGil() noexcept(false) {
    if (state_ != nullptr) PyEval_RestoreThread(state_);
  }

 private:
  void* const state_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PYTHON_H_
