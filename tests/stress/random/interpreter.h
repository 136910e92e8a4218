// The state of one run. Beside each piece of memory it keeps a sequential model: the bytes that it
// would hold if every step had finished before the next began.

#ifndef TIDEGATE_TESTS_STRESS_RANDOM_INTERPRETER_H_
#define TIDEGATE_TESTS_STRESS_RANDOM_INTERPRETER_H_

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tidegate/base/clock.h"
#include "tidegate/device/sim/internal/split_mix.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/private_pool.h"
#include "tidegate/sync/graph_capture.h"
#include "tidegate/tests/stress/random/execute.h"

namespace tidegate::test {

// It is its own clock: a wait takes no time, lets file I/O finish, and gives up if it never ends.
class Interpreter final : private Clock {
 public:
  Interpreter(const Program& program, const Conditions& conditions);
  Outcome Run() &&;

 private:
  // A byte of the model whose value nothing has decided.
  static constexpr std::byte kUnknown{0};
  using Contents = std::vector<std::byte>;

  struct Lane {
    Stream stream;
    bool imported = false;
  };
  // A blob or a host buffer. Borrows share the model.
  struct Item {
    Blob blob;
    HostBuffer host;
    Stream allocated_on;
    std::shared_ptr<Contents> model;

    const Buffer& buffer() const { return blob.empty() ? static_cast<const Buffer&>(host) : blob; }
  };
  struct OpenedView {
    std::shared_ptr<Contents> model;
    Stream stream;
    // One of them is open.
    ReadView reader;
    WriteView writer;
  };
  // Memory straight from a pool, whose accesses the program orders itself.
  struct Raw {
    Allocation allocation;
    Stream allocated_on;
    Point written;
    Fence uses;
    Contents model;
  };
  // The simulator has no graphs, so the program keeps the work and submits it at each launch.
  struct Graph {
    struct Access {
      std::byte* data;
      Contents model;
      bool write;
      // Whether it reads what was written before the capture.
      bool is_input = false;
    };

    std::optional<Pool> pool;
    // The capture was announced, or else it has a private pool.
    GraphCapture capture;
    std::unique_ptr<PrivatePool> private_pool;
    std::vector<Access> work;
    // What was still live when the capture ended.
    std::vector<Allocation> results;
    // Graphs that share their memory share this too, which orders their launches.
    std::shared_ptr<Point> last_launch = std::make_shared<Point>();
  };
  // A point, and whether the work before it has really run.
  struct Milestone {
    Point point;
    std::shared_ptr<bool> passed;
  };
  struct FileIo {
    Point point;
    std::function<void()> touch;
  };

  // --- interpreter.cc: the verdict, and the end of a run.

  absl::Duration Now() override { return now_; }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override;
  void Violate(std::string_view what);
  // Runs `action`, and reports a status that neither the budget nor the injected failure explains.
  void Judge(absl::FunctionRef<absl::Status()> action);
  absl::Status Take(const Step& step);
  bool faulted() const { return sim_->failed_call().has_value(); }
  bool MayHaveFailedAStream() const;
  void CheckPools();
  void DropEverything();
  absl::Status CheckProgress();
  void ShutDown();
  void CheckNothingLeaked();

  // --- steps.cc, buffer_steps.cc, graph_steps.cc and pause_steps.cc

#define TG_METHOD(name, weight) absl::Status name(const Step& step);
  TG_STEP_KINDS(TG_METHOD)
#undef TG_METHOD

  absl::StatusOr<Stream> StreamOf(const Step& step);
  absl::StatusOr<Pool> PoolOf(const Stream& stream);
  absl::StatusOr<Raw*> RawOf(const Step& step);
  // By value, because an evictor may empty the slot.
  absl::StatusOr<Item> ItemIn(size_t slot, const Step& step);
  absl::StatusOr<Item> NewItem(const Step& step);
  absl::StatusOr<OpenedView> Open(const Step& step, bool write);
  // Whether the library must refuse the access. The host is the unset stream.
  bool Forbidden(const Item& item, const Stream& stream, bool write) const;
  // A forbidden access that was refused becomes kCancelled, which ends the step and no more.
  static absl::Status Expect(bool forbidden, const absl::Status& status);
  Bytes Evict();
  absl::Status CaptureInput(Graph& graph, const Stream& stream, const Raw& input);
  absl::Status CaptureTemporaries(Graph& graph, const Stream& stream, const Step& step);
  static absl::Status FreeInGraph(Graph& graph, const Allocation& allocation);
  // Whether the step touches no device memory, and allocates none from a pool that may be paused.
  static bool MayRunWhilePaused(Step::Kind kind);
  absl::Status ResumeAll();
  void ForgetContents(int device);
  absl::Status UseTheRoom(const Stream& stream, Bytes size);

  std::byte NewValue();
  void Compare(const std::byte* data, const Contents& model);
  // The first two declare nothing to the checker, as a graph's launch does not.
  absl::Status SubmitCompare(const Stream& stream, const std::byte* data, const Contents& model);
  absl::Status SubmitSet(const Stream& stream, std::byte* data, size_t size, std::byte value);
  absl::Status SubmitRead(const Stream& stream, const std::byte* data, const Contents& model);
  absl::Status SubmitWrite(const Stream& stream, std::byte* data, Contents& model);

  const Program& program_;
  const Conditions& conditions_;
  Outcome outcome_;
  size_t step_index_ = 0;
  internal::SplitMix64 dice_;
  absl::Duration now_;
  int pauses_ = 0;
  uint8_t last_value_ = 0;
  // Deleters, releases and callbacks that have yet to run.
  int owed_ = 0;
  int wrapped_blobs_ = 0;
  bool failure_reported_ = false;
  bool stream_failed_ = false;
  std::deque<Contents> pageable_;

  std::shared_ptr<SimBackend> sim_;
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<SyncManager> sync_;
  Budget budget_;
  // One for each device, and one that takes their room while they are paused.
  std::array<std::optional<Pool>, 3> pools_;
  std::optional<PinnedArena> arena_;
  std::optional<HostTimeline> disk_;
  std::array<std::optional<Lane>, Program::kMostStreams> lanes_;
  std::array<Item, Program::kSlots> items_;
  std::array<OpenedView, 2> views_;
  std::array<std::optional<Raw>, Program::kSlots> raws_;
  std::array<Graph, 2> graphs_;
  std::array<Milestone, Program::kSlots> milestones_;
  std::vector<FileIo> file_io_;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_STRESS_RANDOM_INTERPRETER_H_
