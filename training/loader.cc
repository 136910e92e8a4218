#include "tidegate/training/loader.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <future>
#include <limits>
#include <span>
#include <string_view>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "libdeflate.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"
#include "tidegate/training/internal/batch_order.h"
#include "tidegate/training/internal/dataset.h"

namespace tidegate {
namespace {

using internal::BatchOrder;
using internal::Dataset;
using internal::Window;

constexpr int64_t kMaxInt = std::numeric_limits<int32_t>::max();
// The limit on positions and epochs, which keeps their sum from overflowing.
constexpr int64_t kMaxIndex = int64_t{1} << 61;

template <typename T>
absl::Status CheckRange(std::string_view name, T value, T least, T most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", value, ", but must be from ", least, " to ", most));
}

absl::Status Check(const LoaderOptions& options) {
  constexpr auto check = CheckRange<int64_t>;
  TG_RETURN_IF_ERROR(check("sequence_length", options.sequence_length, 1, kMaxInt));
  TG_RETURN_IF_ERROR(check("batch_size", options.batch_size, 1, kMaxInt / options.sequence_length));
  TG_RETURN_IF_ERROR(check("vocab_size", options.vocab_size, 1, kMaxInt));
  TG_RETURN_IF_ERROR(check("end_token", options.end_token.value_or(0), 0, options.vocab_size - 1));
  TG_RETURN_IF_ERROR(check("bucket_multiplier", options.bucket_multiplier, 1, kMaxInt));
  TG_RETURN_IF_ERROR(check("data_epoch_offset", options.data_epoch_offset, 0, kMaxIndex));
  TG_RETURN_IF_ERROR(check("prefix_crop_min_remaining_tokens",
                           options.prefix_crop_min_remaining_tokens, 1, kMaxInt));
  TG_RETURN_IF_ERROR(check("num_workers", options.num_workers, 0, 1024));
  TG_RETURN_IF_ERROR(check("batches_ahead", options.batches_ahead, 0, kMaxInt));
  return CheckRange("prefix_crop_probability", options.prefix_crop_probability, 0.0, 1.0);
}

// The result's view is not open, because a view belongs to the thread that opens it.
absl::StatusOr<LoadedBatch> Fill(const Dataset& dataset, std::span<const Window> rows,
                                 int64_t epoch, HostBuffer buffer, int length) {
  TG_ASSIGN_OR_RETURN(const WriteView view, buffer.WriteOnHost());
  const std::span inputs(reinterpret_cast<int32_t*>(view.data()), rows.size() * length);
  const std::span labels(inputs.data() + inputs.size(), inputs.size());
  TG_RETURN_IF_ERROR(dataset.Fill(rows, inputs, labels));
  int64_t real_tokens = 0;
  for (const Window& row : rows) real_tokens += row.length;
  return LoadedBatch{
      .tokens = {.rows = static_cast<int>(rows.size()),
                 .length = length,
                 .inputs = inputs.data(),
                 .labels = labels.data()},
      .real_tokens = real_tokens,
      .epoch = epoch,
      .checksum = libdeflate_crc32(0, view.data(), view.size().count()),
      .buffer = std::move(buffer),
  };
}

}  // namespace

// The caller's thread chooses the rows and takes the memory, and workers only touch the file. So
// their timing changes neither the batches nor what a budget sees.
struct Loader::State {
  using Job = std::packaged_task<absl::StatusOr<LoadedBatch>()>;

  State(PinnedArena arena, LoaderOptions options, std::unique_ptr<const Dataset> dataset)
      : arena(std::move(arena)),
        options(std::move(options)),
        dataset(std::move(dataset)),
        order(*this->dataset, this->options) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    {
      const internal::MutexLock lock(mu);
      stopping = true;
    }
    has_jobs.notify_all();
    for (std::thread& worker : workers) worker.join();
  }

  // Starts filling the next batch that has been neither returned nor started.
  absl::Status BeginBatch() {
    const int64_t index = position + std::ssize(ahead);
    const std::span<const Window> rows = order.RowsOf(index);
    const int length = std::ranges::max(rows, {}, &Window::length).length;
    const Bytes size(2 * sizeof(int32_t) * rows.size() * length);
    TG_ASSIGN_OR_RETURN(HostBuffer buffer, HostBuffer::Allocate(arena, size, "batch"));
    Job job([this, rows = std::vector(rows.begin(), rows.end()), epoch = order.EpochOf(index),
             buffer = std::move(buffer),
             length]() mutable { return Fill(*dataset, rows, epoch, std::move(buffer), length); });
    ahead.push_back(job.get_future());
    if (workers.empty()) {
      job();
    } else {
      const internal::MutexLock lock(mu);
      jobs.push_back(std::move(job));
      has_jobs.notify_one();
    }
    return absl::OkStatus();
  }

  void Work() {
    while (true) {
      internal::MutexLock lock(mu);
      while (!stopping && jobs.empty()) mu.Wait(has_jobs);
      if (stopping) return;
      Job job = std::move(jobs.front());
      jobs.pop_front();
      lock.Unlock();
      job();
    }
  }

  // Discards the prepared batches, and returns when no worker is using one.
  void DropAhead() {
    for (auto& batch : ahead) std::ignore = batch.get();
    ahead.clear();
  }

  const internal::ProcessStamp process;
  const PinnedArena arena;
  const LoaderOptions options;
  const std::unique_ptr<const Dataset> dataset;
  BatchOrder order;
  int64_t position = 0;
  // The batches from `position` on.
  std::deque<std::future<absl::StatusOr<LoadedBatch>>> ahead;

  internal::Mutex mu;
  std::condition_variable has_jobs;
  std::deque<Job> jobs ABSL_GUARDED_BY(mu);
  bool stopping ABSL_GUARDED_BY(mu) = false;
  std::vector<std::thread> workers;
};

absl::StatusOr<std::unique_ptr<Loader>> Loader::Open(const PinnedArena& arena,
                                                     const LoaderOptions& options) {
  TG_RETURN_IF_ERROR(Check(options));
  TG_ASSIGN_OR_RETURN(std::unique_ptr<const Dataset> dataset, Dataset::Open(options));
  auto state = std::make_unique<State>(arena, options, std::move(dataset));
  for (int i = 0; i < options.num_workers; ++i) {
    absl::StatusOr<std::thread> worker =
        internal::StartThread("tg-loader", [&state = *state] { state.Work(); });
    if (!worker.ok()) return WithContext(worker.status(), "num_workers is too high");
    state->workers.push_back(*std::move(worker));
  }
  return std::unique_ptr<Loader>(new Loader(std::move(state)));
}

Loader::Loader(std::unique_ptr<State> state) : state_(std::move(state)) {}

Loader::~Loader() {
  // After a fork the workers are gone, and joining them would never end.
  if (!state_->process.valid()) internal::Leak(std::move(state_));
}

absl::StatusOr<LoadedBatch> Loader::Next() {
  State& state = *state_;
  TG_RETURN_IF_ERROR(state.process.Check());
  if (state.ahead.empty()) TG_RETURN_IF_ERROR(state.BeginBatch());
  // If memory is short, fewer batches are prepared ahead.
  while (!state.workers.empty() && std::ssize(state.ahead) <= state.options.batches_ahead) {
    if (!state.BeginBatch().ok()) break;
  }
  absl::StatusOr<LoadedBatch> batch = state.ahead.front().get();
  state.ahead.pop_front();
  absl::StatusOr<ReadView> view = batch.ok() ? batch->buffer.ReadOnHost() : batch.status();
  if (!view.ok()) {
    state.DropAhead();
    return view.status();
  }
  batch->view = *std::move(view);
  ++state.position;
  return batch;
}

absl::Status Loader::Seek(int64_t position) {
  TG_RETURN_IF_ERROR(state_->process.Check());
  TG_RETURN_IF_ERROR(CheckRange<int64_t>("the data position", position, 0, kMaxIndex));
  state_->DropAhead();
  state_->position = position;
  return absl::OkStatus();
}

int64_t Loader::position() const { return state_->position; }
int64_t Loader::batches_per_epoch() const { return state_->order.batches_per_epoch(); }
uint64_t Loader::fingerprint() const { return state_->dataset->fingerprint(); }

}  // namespace tidegate
