// Seeded random clients of one budget: offloaders whose storages come and go, and plain allocators.
//
// Each keeps its own record of what every byte should be, and fails the running test if it reads
// anything else. None ever needs more than its stated room, so no call may fail.

#ifndef TIDEGATE_TESTS_STRESS_OFFLOAD_CLIENTS_H_
#define TIDEGATE_TESTS_STRESS_OFFLOAD_CLIENTS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "tidegate/offload/offloader.h"
#include "tidegate/tests/offload/files.h"

namespace tidegate::test {

class Client {
 public:
  Client(Runtime& runtime, uint32_t seed);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  virtual ~Client();

  virtual void Step() = 0;
  uint64_t bytes_compared() const { return bytes_compared_; }

 protected:
  uint32_t Below(size_t limit) { return static_cast<uint32_t>(random_() % limit); }
  const Stream& AnyStream() { return streams_[Below(4) == 0 ? 1 : 0]; }
  // Queues a copy of device memory, and compares it later.
  void Expect(const std::byte* device, std::string expected, const Stream& stream);
  void Compare(std::string_view seen, std::string_view expected);
  void CompareQueued();

  Runtime& runtime_;

 private:
  struct Sight {
    std::string expected;
    HostBuffer seen;
  };

  std::mt19937 random_;
  std::vector<Stream> streams_;
  std::vector<Sight> sights_;
  uint64_t bytes_compared_ = 0;
};

class AllocatingClient final : public Client {
 public:
  using Client::Client;

  static Bytes Room(Bytes granule);
  void Step() override;

 private:
  Blob blob_;
  char value_ = 0;
};

class OffloadingClient final : public Client {
 public:
  struct Habits {
    // Whether it takes a lease inside another, adopts allocations from the pool, and holds a unit.
    bool nests = false;
    bool adopts = false;
    bool holds = false;
  };

  OffloadingClient(Runtime& runtime, uint32_t seed, Habits habits);
  ~OffloadingClient() override;

  // For one lease, hold or allocation that is about to be adopted.
  static Bytes Room(Bytes granule);
  void Step() override;
  uint64_t leases() const { return leases_; }

 private:
  struct Whole {
    std::string expected;
    // The caller's memory, if that is its home.
    std::string home;
    bool written_back = false;
  };
  struct Storage {
    std::string_view expected() const {
      return std::string_view(whole->expected).substr(offset, size);
    }

    StorageId id{};
    std::shared_ptr<Whole> whole;
    size_t offset = 0;
    size_t size = 0;
    bool is_part = false;
  };
  struct Unit {
    UnitId id{};
    std::string name;
    std::vector<std::pair<Storage, bool>> members;
  };

  void Open();
  void Close();
  void AddStorage();
  absl::StatusOr<StorageId> AddWithRandomHome(Whole& whole);
  void AddPart();
  void AddUnit();
  void RemoveUnit();
  void RemoveStorage();
  void RunUnit(const Unit& unit, bool may_nest);
  void Work(const Lease& lease, const Unit& unit, const std::optional<Stream>& stream);
  void AccessFromHost();
  void ChangeOrderOrHold();
  void CheckContents(const Storage& storage);

  const Habits habits_;
  ScratchFolder folder_;
  std::optional<Offloader> offloader_;
  std::vector<Storage> storages_;
  std::vector<Unit> units_;
  std::optional<std::string> held_;
  size_t next_unit_ = 0;
  uint32_t names_ = 0;
  uint64_t leases_ = 0;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_STRESS_OFFLOAD_CLIENTS_H_
