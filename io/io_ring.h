// An io_uring that one thread drives, and any thread can wake.

#ifndef TIDEGATE_IO_IO_RING_H_
#define TIDEGATE_IO_IO_RING_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

struct io_uring;  // NOLINT(readability-identifier-naming): liburing's name.

namespace tidegate::internal {

class IoRing {
  struct Private {};

 public:
  struct Result {
    void* tag;
    // How many bytes were moved: none after an error, and perhaps too few without one.
    size_t moved;
  };

  // Null if the kernel is too old or the container forbids it.
  static std::unique_ptr<IoRing> Create(size_t depth);

  explicit IoRing(Private);
  IoRing(const IoRing&) = delete;
  IoRing& operator=(const IoRing&) = delete;
  // REQUIRES: Wait() has returned all that was added.
  ~IoRing();

  // REQUIRES: fewer than `depth` transfers are unfinished, and `tag` is not null.
  void Add(int descriptor, uint64_t offset, std::span<std::byte> buffer, bool write, void* tag);

  // Starts what was added, then blocks until a transfer ends or Wake() has been called.
  std::vector<Result> Wait();
  // Starts what was added, without waiting.
  void Start();

  // Thread-safe. Never blocks.
  void Wake() const;

 private:
  void ListenForWake();

  // Null until the kernel has set it up.
  std::unique_ptr<io_uring> ring_;
  const int wake_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_IO_RING_H_
