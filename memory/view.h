// A view is the permission to submit work on a blob or host buffer, and the only way to its bytes.
//
// Opening one inserts exactly the waits that the work needs. Closing it, which the destructor does,
// marks the stream, so the memory lives until all work submitted meanwhile is done. Close a view
// after submitting the work, not after the work has run. A view is used by one thread at a time.

#ifndef TIDEGATE_MEMORY_VIEW_H_
#define TIDEGATE_MEMORY_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/point.h"
#include "tidegate/sync/stream.h"

namespace tidegate {

namespace internal {

class BufferState;

enum class Access : uint8_t { kRead, kWrite };

// Who uses some memory, and how.
struct Use {
  // Unset for the host.
  std::optional<Stream> stream;
  Access access = Access::kRead;
  std::source_location where;
  // A copy reaches any device's memory; other work needs peer access.
  bool is_copy = false;
  // For a use on the host, the thread takes the place of the stream when conflicts are checked.
  std::thread::id opener = std::this_thread::get_id();
};

// The base of ReadView and WriteView: one use of a buffer, from its opening to its close.
class OpenUse {
 public:
  OpenUse() = default;
  OpenUse(std::shared_ptr<BufferState> state, const Use& use, std::span<std::byte> bytes)
      : state_(std::move(state)), use_(use), bytes_(bytes) {}
  OpenUse(OpenUse&& other) noexcept { *this = std::move(other); }
  OpenUse& operator=(OpenUse&& other) noexcept;
  ~OpenUse() { Close(); }

  Bytes size() const { return Bytes(bytes_.size()); }

  // Ends the use. Closing again does nothing.
  void Close();

  // Ends the use with a recorded event, so that whoever waits for this work waits for no later
  // work. The view is closed even if the record fails.
  absl::StatusOr<Point> CloseAndRecord();

  // Ends the use, but counts it as going on until `done`, a point of a host timeline. A file read
  // ends its view this way.
  void CloseAt(Point done);

 protected:
  std::span<std::byte> mutable_bytes() const { return bytes_; }

 private:
  void End(const Fence& done);

  std::shared_ptr<BufferState> state_;
  Use use_;
  std::span<std::byte> bytes_;
};

}  // namespace internal

template <typename Byte>
class View : public internal::OpenUse {
 public:
  View() = default;
  explicit View(internal::OpenUse use) : OpenUse(std::move(use)) {}

  // Null once the view is closed, and for empty memory.
  Byte* data() const { return mutable_bytes().data(); }
  std::span<Byte> bytes() const { return mutable_bytes(); }
};

using ReadView = View<const std::byte>;
// A write view allows reading too.
using WriteView = View<std::byte>;

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_VIEW_H_
