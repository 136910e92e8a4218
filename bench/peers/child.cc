#include "tidegate/bench/peers/child.h"

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/bench/peers/must.h"

namespace tidegate::peers {

void Channel::SendBytes(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent <= 0) Die(absl::StrCat("the process for ", peer_, " failed"));
    bytes = bytes.subspan(sent);
  }
}

void Channel::ReceiveBytes(std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t received = recv(socket_, bytes.data(), bytes.size(), 0);
    if (received <= 0) Die(absl::StrCat("the process for ", peer_, " failed"));
    bytes = bytes.subspan(received);
  }
}

Child::Child(std::string name, absl::FunctionRef<void(const Channel&)> body)
    : channel_(Start(body), std::move(name)) {}

Child::~Child() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
  close(channel_.socket());
}

int Child::Start(absl::FunctionRef<void(const Channel&)> body) {
  int sockets[2];
  pid_ = socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 ? fork() : -1;
  if (pid_ < 0) Die(absl::ErrnoToStatus(errno, "cannot start a process").ToString());
  if (pid_ > 0) {
    close(sockets[1]);
    return sockets[0];
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  close(sockets[0]);
  // glibc leaves out a mutex's atomic instructions until the process has started a thread.
  std::thread([] {}).join();
  body(Channel(sockets[1], "the report"));
  std::_Exit(0);
}

}  // namespace tidegate::peers
