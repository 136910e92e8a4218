// An offloader under the checker, beside what each of its storages should hold. Copies stand for
// a model's kernels.

#ifndef TIDEGATE_TESTS_OFFLOAD_OFFLOADED_MODEL_H_
#define TIDEGATE_TESTS_OFFLOAD_OFFLOADED_MODEL_H_

#include <deque>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/offload/offloader.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

inline constexpr Bytes kGranule = 16_KiB;
inline constexpr Bytes kLayer = 2 * kGranule;

enum class HomeKind : uint8_t { kFile, kConstMemory, kMemory, kNone };

inline std::span<std::byte> BytesOf(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

class Model {
 public:
  Model(const std::string& device, Bytes budget, OffloadOptions options = {}, uint64_t seed = 0)
      : Model(Must(Runtime::Open(DeviceChoice{OpenBackend(device, seed)},
                                 {.budget = budget, .check = true})),
              std::move(options)) {}
  // One more model in that runtime's budget.
  explicit Model(std::shared_ptr<Runtime> shared, OffloadOptions options = {})
      : runtime(std::move(shared)) {
    if (options.spill_dir.empty()) options.spill_dir = folder.path();
    offloader = Must(Offloader::Create(*runtime, options));
  }
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model() {
    Verify();
    if (offloader) {
      EXPECT_OK(offloader->CheckInvariants());
    }
    offloader.reset();
    if (runtime.use_count() > 1) return;
    EXPECT_EQ(runtime->pool().stats().live, 0_B);
    EXPECT_EQ(runtime->arena().stats().live, 0_B);
    EXPECT_EQ(runtime->checker()->races(), 0);
  }

  Offloader* operator->() { return &*offloader; }

  StorageId AddStorage(Bytes size, HomeKind kind) {
    const std::string name = absl::StrCat("s", expected.size());
    std::string& home =
        homes.emplace_back(expected.emplace_back(RandomBytes(size.count(), ++seeds_)));
    if (kind == HomeKind::kFile) {
      // At an odd offset or on a page, so that both ways of reading are taken.
      const size_t offset = seeds_ % 2 == 0 ? 4096 : 13;
      const std::string path = folder.Write(name, std::string(offset, 'x') + home);
      return Must(offloader->AddStorage(name, Must(FileRange::Open(path, offset, size))));
    }
    if (kind != HomeKind::kNone) {
      return Must(
          offloader->AddStorage(name, HostRange{home.data(), size, kind == HomeKind::kMemory}));
    }
    const StorageId id = Must(offloader->AddStorage(name, size));
    EXPECT_OK(offloader->Write(id, BytesOf(home)));
    return id;
  }

  UnitId AddUnit(const Unit& unit) { return Must(offloader->AddUnit(units.emplace_back(unit))); }

  void AddLayers(int count, HomeKind kind, bool written = false) {
    for (int i = 0; i < count; ++i) {
      Unit unit = {.name = absl::StrCat("layer ", i)};
      (written ? unit.writes : unit.reads).push_back(AddStorage(kLayer, kind));
      AddUnit(unit);
    }
  }

  // Reads all of the unit's storages into new device memory, and changes those that it writes.
  void Work(const Lease& lease, UnitId id, const Stream& on) {
    const Unit& unit = units[static_cast<size_t>(id)];
    for (const auto* list : {&unit.reads, &unit.writes}) {
      for (const StorageId storage : *list) {
        std::string& bytes = expected[static_cast<size_t>(storage)];
        if (bytes.empty()) continue;
        Sight& sight =
            sights_.emplace_back(Sight{bytes, Must(runtime->NewHostBuffer(Bytes(bytes.size())))});
        const WriteView view = Must(sight.seen.Write(on));
        EXPECT_OK(runtime->backend().Copy(on.handle(), view.data(), lease.bytes(storage).data(),
                                          view.size()));
        if (list != &unit.writes) continue;
        const size_t count = 1 + (++seeds_ * 7919 % bytes.size());
        bytes.replace(0, count, count, static_cast<char>(seeds_));
        EXPECT_OK(runtime->backend().Fill(on.handle(), lease.mutable_bytes(storage).data(),
                                          static_cast<std::byte>(seeds_), Bytes(count)));
      }
    }
  }

  void Run(const std::vector<uint32_t>& order) {
    for (const uint32_t unit : order)
      Work(Must(offloader->Acquire(UnitId{unit}, stream)), UnitId{unit}, stream);
    EXPECT_OK(offloader->EndPass());
  }
  void RunAll(int passes = 1) {
    std::vector<uint32_t> order(units.size());
    std::iota(order.begin(), order.end(), 0);
    for (int pass = 0; pass < passes; ++pass) Run(order);
  }

  // What it loads while `run` runs.
  template <typename Function>
  Bytes LoadedBy(Function run) {
    const Bytes before = offloader->stats().loaded;
    run();
    return offloader->stats().loaded - before;
  }

  std::string Contents(StorageId storage, Bytes size) {
    std::string bytes(size.count(), '?');
    EXPECT_OK(offloader->Read(storage, BytesOf(bytes)));
    return bytes;
  }

  void Verify() {
    for (const Sight& sight : std::exchange(sights_, {})) {
      const ReadView view = Must(sight.seen.ReadOnHost());
      EXPECT_TRUE(std::string_view(reinterpret_cast<const char*>(view.data()),
                                   view.size().count()) == sight.expected);
    }
  }

  void VerifyContents() {
    for (uint32_t id = 0; id < expected.size(); ++id)
      EXPECT_TRUE(Contents(StorageId{id}, Bytes(expected[id].size())) == expected[id]) << id;
  }

  ScratchFolder folder;
  std::deque<std::string> homes;
  std::vector<std::string> expected;
  std::vector<Unit> units;
  std::shared_ptr<Runtime> runtime;
  Stream stream = Must(runtime->NewStream("compute"));
  std::optional<Offloader> offloader;

 private:
  struct Sight {
    std::string expected;
    HostBuffer seen;
  };

  static std::shared_ptr<Backend> OpenBackend(const std::string& device, uint64_t seed) {
    if (device == "host") return Must(OpenHostBackend({.granule = kGranule}));
    if (device == "stand_in")
      return Must(OpenFakeCuda({.granularity = kGranule.count()}, {.granule = kGranule}));
    return Must(
        SimBackend::Open({.seed = seed, .granule = kGranule, .can_map = device != "segments"}));
  }

  uint32_t seeds_ = 0;
  std::vector<Sight> sights_;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_OFFLOADED_MODEL_H_
