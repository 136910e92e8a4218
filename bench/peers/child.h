// A forked process, and the connection over which its parent sends it plain data.

#ifndef TIDEGATE_BENCH_PEERS_CHILD_H_
#define TIDEGATE_BENCH_PEERS_CHILD_H_

#include <sys/types.h>

#include <cstddef>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"

namespace tidegate::peers {

// One end of a connection. If the other end has gone, a call ends this process.
class Channel {
 public:
  // It does not own `socket`. `peer` names the other end in errors.
  Channel(int socket, std::string peer) : socket_(socket), peer_(std::move(peer)) {}

  template <typename T>
  void Send(const T& value) const {
    static_assert(std::is_trivially_copyable_v<T>);
    SendBytes(std::as_bytes(std::span(&value, 1)));
  }
  template <typename T>
  T Receive() const {
    T value{};
    ReceiveBytes(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  template <typename T>
  void SendVector(const std::vector<T>& values) const {
    static_assert(std::is_trivially_copyable_v<T>);
    Send(values.size());
    SendBytes(std::as_bytes(std::span(values)));
  }
  template <typename T>
  std::vector<T> ReceiveVector() const {
    std::vector<T> values(Receive<size_t>());
    ReceiveBytes(std::as_writable_bytes(std::span(values)));
    return values;
  }

  int socket() const { return socket_; }

 private:
  void SendBytes(std::span<const std::byte> bytes) const;
  void ReceiveBytes(std::span<std::byte> bytes) const;

  int socket_;
  std::string peer_;
};

class Child {
 public:
  // Runs `body` in a new process. REQUIRES: this one has never used CUDA or started a thread.
  Child(std::string name, absl::FunctionRef<void(const Channel& parent)> body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  // Kills the process.
  ~Child();

  const Channel& channel() const { return channel_; }

 private:
  // Sets `pid_`, and returns the parent's socket.
  int Start(absl::FunctionRef<void(const Channel&)> body);

  pid_t pid_ = 0;
  Channel channel_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_CHILD_H_
