#include "tidegate/bench/peers/trial_runner.h"

#include <cstdint>
#include <functional>
#include <utility>

#include "tidegate/bench/peers/must.h"
#include "tidegate/device/cuda/cuda_backend.h"

namespace tidegate::peers {
namespace {

enum class Measure : uint8_t { kNanoseconds, kUse, kRunOnce };

std::optional<std::string> FindGpu() {
  const Child child("finding a GPU", [](const Channel& parent) {
    std::string name;
    if (const auto backend = OpenCudaBackend(); backend.ok())
      name = Must((*backend)->DescribeDevice(0)).description;
    parent.SendVector(std::vector<char>(name.begin(), name.end()));
  });
  const std::vector<char> name = child.channel().ReceiveVector<char>();
  if (name.empty()) return std::nullopt;
  return std::string(name.begin(), name.end());
}

void SendWork(const Channel& channel, const Work& work) {
  channel.Send(work.shape);
  channel.SendVector(work.before);
  channel.Send(work.passes.size());
  for (const Steps& pass : work.passes) channel.SendVector(pass);
}

Work ReceiveWork(const Channel& channel) {
  Work work = {.shape = channel.Receive<Work::Shape>(), .before = channel.ReceiveVector<Step>()};
  work.passes.resize(channel.Receive<size_t>());
  for (Steps& pass : work.passes) pass = channel.ReceiveVector<Step>();
  return work;
}

}  // namespace

struct TrialRunner::Request {
  Measure measure = Measure::kNanoseconds;
  std::optional<size_t> budget;
};

TrialRunner::TrialRunner(std::string folder, Options options)
    : folder_(std::move(folder)),
      gpu_(options.stand_in ? std::nullopt : FindGpu()),
      keep_processes_(options.keep_processes || gpu_.has_value()) {}

std::vector<AllocatorSpec> TrialRunner::Specs() const {
  std::vector<AllocatorSpec> specs = {kTidegate, kPyTorch, kExpandable, kCppPool, kRmm};
  // It is part of the driver, so over the stand-in there would be nothing to measure.
  if (gpu_.has_value()) specs.push_back(kMallocAsync);
  return specs;
}

void TrialRunner::Serve(const Libraries& libraries, const Channel& parent) {
  for (;;) {
    const auto request = parent.Receive<Request>();
    const Work work = ReceiveWork(parent);
    // The trial ends before the answer is sent, so that the next allocator has the whole device.
    const auto run = [&](auto measure) {
      return std::invoke(measure, Trial(libraries, work, request.budget));
    };
    switch (request.measure) {
      case Measure::kNanoseconds:
        parent.Send(run(&Trial::Nanoseconds));
        break;
      case Measure::kUse:
        parent.Send(run(&Trial::Use));
        break;
      case Measure::kRunOnce:
        parent.Send(run(&Trial::RunOnce));
        break;
    }
  }
}

template <typename Result>
Result TrialRunner::Ask(const AllocatorSpec& spec, const Work& work, const Request& request) {
  const auto serve = [&](const Channel& parent) {
    Serve(Libraries(folder_, spec, !gpu_.has_value()), parent);
  };
  const auto process = processes_.try_emplace(spec.name, std::string(spec.name), serve).first;
  const Channel& channel = process->second.channel();
  channel.Send(request);
  SendWork(channel, work);
  const auto result = channel.Receive<Result>();
  if (!keep_processes_) processes_.erase(process);
  return result;
}

double TrialRunner::Nanoseconds(const AllocatorSpec& spec, const Work& work) {
  return Ask<double>(spec, work, {Measure::kNanoseconds});
}

Usage TrialRunner::Use(const AllocatorSpec& spec, const Work& work) {
  return Ask<Usage>(spec, work, {Measure::kUse});
}

std::optional<CallCounts> TrialRunner::RunWithin(const AllocatorSpec& spec, const Work& work,
                                                 std::optional<size_t> budget) {
  return Ask<std::optional<CallCounts>>(spec, work, {Measure::kRunOnce, budget});
}

}  // namespace tidegate::peers
