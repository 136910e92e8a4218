#include "tidegate/io/io_ring.h"

#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

namespace tidegate::internal {
namespace {

// A request's length has 32 bits.
constexpr size_t kLargestTransfer = size_t{1} << 30U;

}  // namespace

std::unique_ptr<IoRing> IoRing::Create(size_t depth) {
  auto ring = std::make_unique<io_uring>();
  auto result = std::make_unique<IoRing>(Private{});
  if (result->wake_ < 0 || io_uring_queue_init(depth + 1, ring.get(), 0) != 0) return nullptr;
  result->ring_ = std::move(ring);
  // IORING_FEAT_RW_CUR_POS stands for Linux 5.6, which added plain reads and writes. The second
  // test is for a seccomp filter that lets a ring be created but not entered.
  if ((result->ring_->features & IORING_FEAT_RW_CUR_POS) == 0 ||
      io_uring_get_events(result->ring_.get()) < 0) {
    return nullptr;
  }
  result->ListenForWake();
  return result;
}

IoRing::IoRing(Private) : wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

IoRing::~IoRing() {
  if (ring_ != nullptr) io_uring_queue_exit(ring_.get());
  if (wake_ >= 0) close(wake_);
}

void IoRing::Add(int descriptor, uint64_t offset, std::span<std::byte> buffer, bool write,
                 void* tag) {
  io_uring_sqe* const entry = io_uring_get_sqe(ring_.get());
  const size_t size = std::min(buffer.size(), kLargestTransfer);
  if (write) {
    io_uring_prep_write(entry, descriptor, buffer.data(), size, offset);
  } else {
    io_uring_prep_read(entry, descriptor, buffer.data(), size, offset);
  }
  io_uring_sqe_set_data(entry, tag);
}

std::vector<IoRing::Result> IoRing::Wait() {
  const int submitted = io_uring_submit_and_wait(ring_.get(), 1);
  // The kernel is short of memory. What it did not take stays in the ring for the next call.
  if (submitted < 0 && submitted != -EINTR) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::vector<Result> results;
  for (io_uring_cqe* ended = nullptr; io_uring_peek_cqe(ring_.get(), &ended) == 0;) {
    if (void* const tag = io_uring_cqe_get_data(ended)) {
      results.push_back({tag, static_cast<size_t>(std::max(ended->res, 0))});
    } else {
      eventfd_t wakes = 0;
      eventfd_read(wake_, &wakes);
      ListenForWake();
    }
    io_uring_cqe_seen(ring_.get(), ended);
  }
  return results;
}

void IoRing::Start() { io_uring_submit(ring_.get()); }

void IoRing::Wake() const { eventfd_write(wake_, 1); }

void IoRing::ListenForWake() {
  io_uring_sqe* const entry = io_uring_get_sqe(ring_.get());
  io_uring_prep_poll_add(entry, wake_, POLLIN);
  io_uring_sqe_set_data(entry, nullptr);
}

}  // namespace tidegate::internal
