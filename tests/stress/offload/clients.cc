#include "tests/stress/offload/clients.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

constexpr size_t kLargestStorage = 30'000;
constexpr size_t kMostMembers = 3;

// A block that cannot move may straddle one more granule than its size needs.
Bytes RoomForBlock(Bytes granule) {
  return RoundUp(Footprint(Bytes(kLargestStorage) + 4_KiB, granule), granule) + granule;
}

std::span<std::byte> BytesOf(std::string& text) { return std::as_writable_bytes(std::span(text)); }

}  // namespace

Client::Client(Runtime& runtime, uint32_t seed)
    : runtime_(runtime),
      random_(seed),
      streams_{Must(runtime.NewStream("first")), Must(runtime.NewStream("second"))} {}

Client::~Client() { CompareQueued(); }

void Client::Expect(const std::byte* device, std::string expected, const Stream& stream) {
  const Bytes size(expected.size());
  const Sight& sight =
      sights_.emplace_back(Sight{std::move(expected), Must(runtime_.NewHostBuffer(size))});
  const WriteView view = Must(sight.seen.Write(stream));
  EXPECT_OK(runtime_.backend().Copy(stream.handle(), view.data(), device, size));
}

void Client::Compare(std::string_view seen, std::string_view expected) {
  EXPECT_TRUE(seen == expected) << "byte "
                                << std::ranges::mismatch(seen, expected).in1 - seen.begin()
                                << " of " << seen.size() << " is wrong";
  bytes_compared_ += seen.size();
}

void Client::CompareQueued() {
  for (const Sight& sight : std::exchange(sights_, {})) {
    const ReadView view = Must(sight.seen.ReadOnHost());
    Compare({reinterpret_cast<const char*>(view.data()), view.size().count()}, sight.expected);
  }
}

Bytes AllocatingClient::Room(Bytes granule) { return RoomForBlock(granule); }

void AllocatingClient::Step() {
  const Stream& stream = AnyStream();
  if (blob_.empty()) {
    blob_ = Must(runtime_.NewBlob(Bytes(1 + Below(kLargestStorage)), stream, "plain"));
    ASSERT_OK(Fill(blob_, static_cast<std::byte>(++value_), stream));
    return;
  }
  const ReadView view = Must(blob_.Read(stream));
  Expect(view.data(), std::string(blob_.size().count(), value_), stream);
  blob_ = {};
  if (Below(8) == 0) CompareQueued();
}

OffloadingClient::OffloadingClient(Runtime& runtime, uint32_t seed, Habits habits)
    : Client(runtime, seed), habits_(habits) {
  Open();
}

OffloadingClient::~OffloadingClient() { Close(); }

Bytes OffloadingClient::Room(Bytes granule) { return RoomForBlock(granule) * kMostMembers; }

void OffloadingClient::Open() {
  offloader_ = Must(Offloader::Create(runtime_, {.pinned_limit = 64_KiB * (1 + Below(3)),
                                                 .pageable_limit = 64_KiB * Below(2),
                                                 .spill_dir = folder_.path(),
                                                 .cache_files = Below(2) == 0}));
  for (int i = 0; i < 16; ++i) AddStorage();
  for (int i = 0; i < 10; ++i) AddUnit();
}

void OffloadingClient::Close() {
  for (const Storage& storage : storages_) CheckContents(storage);
  offloader_.reset();
  for (const Storage& storage : storages_) {
    if (storage.whole->written_back) Compare(storage.whole->home, storage.whole->expected);
  }
  storages_.clear();
  units_.clear();
  held_.reset();
}

void OffloadingClient::Step() {
  const uint32_t choice = Below(1000);
  if (choice < 600 && !units_.empty()) {
    if (next_unit_ >= units_.size()) {
      next_unit_ = 0;
      if (Below(4) > 0) {
        ASSERT_OK(offloader_->EndPass());
      }
    }
    RunUnit(units_[Below(8) == 0 ? Below(units_.size()) : next_unit_++], habits_.nests);
  } else if (choice < 660) {
    AddStorage();
  } else if (choice < 700) {
    AddPart();
  } else if (choice < 750) {
    AddUnit();
  } else if (choice < 800) {
    RemoveUnit();
  } else if (choice < 890) {
    RemoveStorage();
  } else if (choice < 960) {
    AccessFromHost();
  } else if (choice < 990) {
    ChangeOrderOrHold();
  } else if (choice < 995) {
    CompareQueued();
  } else if (choice < 998) {
    ASSERT_OK(offloader_->Park());
  } else {
    Close();
    Open();
  }
  ASSERT_OK(offloader_->CheckInvariants());
}

void OffloadingClient::AddStorage() {
  const size_t size = Below(4) == 0 ? 4096 * (1 + Below(7)) : 1 + Below(kLargestStorage);
  const auto whole = std::make_shared<Whole>(Whole{RandomBytes(size, Below(1 << 30))});
  const absl::StatusOr<StorageId> id = AddWithRandomHome(*whole);
  ASSERT_OK(id);
  storages_.push_back({*id, whole, 0, size});
}

absl::StatusOr<StorageId> OffloadingClient::AddWithRandomHome(Whole& whole) {
  const std::string name = absl::StrCat("s", names_++);
  const Bytes size(whole.expected.size());
  const uint32_t kind = Below(habits_.adopts ? 5 : 4);
  if (kind == 0) {
    const size_t offset = Below(2) == 0 ? 4096 : Below(5000);
    const std::string path = folder_.Write(name, std::string(offset, 'x') + whole.expected);
    return offloader_->AddStorage(
        name, Must(FileRange::Open(path, offset, size)),
        Below(2) == 0 ? FilePlacement::kInPlace : FilePlacement::kAligned);
  }
  if (kind == 1) {
    const auto memory = std::make_shared<std::string>(whole.expected);
    return offloader_->AddStorage(name,
                                  HostRange{.data = memory->data(), .size = size, .owner = memory});
  }
  if (kind == 2) {
    whole.home = whole.expected;
    whole.written_back = true;
    return offloader_->AddStorage(name, HostRange{whole.home.data(), size, /*writable=*/true});
  }
  if (kind == 3) {
    TG_ASSIGN_OR_RETURN(const StorageId id, offloader_->AddStorage(name, size));
    TG_RETURN_IF_ERROR(offloader_->Write(id, BytesOf(whole.expected)));
    return id;
  }
  const Stream& stream = AnyStream();
  TG_ASSIGN_OR_RETURN(const Allocation memory, runtime_.pool().Allocate(size, stream));
  std::ranges::fill(whole.expected, whole.expected[0]);
  TG_RETURN_IF_ERROR(runtime_.backend().Fill(stream.handle(), memory.data(),
                                             static_cast<std::byte>(whole.expected[0]), size));
  return offloader_->Adopt(name, memory, stream);
}

void OffloadingClient::AddPart() {
  if (storages_.empty()) return;
  const Storage parent = storages_[Below(storages_.size())];
  const size_t offset = Below(2) == 0 ? Below(parent.size) : Below(parent.size) / 4096 * 4096;
  const size_t size = Below(3) == 0 ? parent.size - offset : 1 + Below(parent.size - offset);
  const StorageId id =
      Must(offloader_->AddPart(absl::StrCat("p", names_++), parent.id, Bytes(offset), Bytes(size)));
  storages_.push_back({id, parent.whole, parent.offset + offset, size, /*is_part=*/true});
}

void OffloadingClient::AddUnit() {
  if (storages_.empty()) return;
  Unit unit = {.name = absl::StrCat("u", names_++)};
  tidegate::Unit described = {.name = unit.name};
  for (uint32_t count = 1 + Below(kMostMembers); count > 0; --count) {
    const Storage& storage = storages_[Below(storages_.size())];
    const auto related = [&](const auto& member) { return member.first.whole == storage.whole; };
    if (std::ranges::any_of(unit.members, related)) continue;
    const bool written = unit.members.emplace_back(storage, Below(3) == 0).second;
    (written ? described.writes : described.reads).push_back(storage.id);
  }
  unit.id = Must(offloader_->AddUnit(std::move(described)));
  units_.push_back(std::move(unit));
}

void OffloadingClient::RemoveUnit() {
  if (units_.empty()) return;
  const auto unit = units_.begin() + Below(units_.size());
  ASSERT_OK(offloader_->RemoveUnit(unit->id));
  if (held_ == unit->name) held_.reset();
  units_.erase(unit);
}

void OffloadingClient::RemoveStorage() {
  if (storages_.empty()) return;
  const auto storage = storages_.begin() + Below(storages_.size());
  bool in_use =
      !storage->is_part && std::ranges::count(storages_, storage->whole, &Storage::whole) > 1;
  for (const Unit& unit : units_) {
    for (const auto& [member, written] : unit.members) in_use = in_use || member.id == storage->id;
  }
  const absl::Status removed = offloader_->RemoveStorage(storage->id);
  if (in_use) {
    EXPECT_ERROR(removed, kFailedPrecondition, "cannot remove");
    return;
  }
  ASSERT_OK(removed);
  if (!storage->is_part && storage->whole->written_back)
    Compare(storage->whole->home, storage->whole->expected);
  storages_.erase(storage);
}

void OffloadingClient::RunUnit(const Unit& unit, bool may_nest) {
  const bool on_host = runtime_.device_info().host_accessible && Below(6) == 0;
  const std::optional<Stream> stream = on_host ? std::nullopt : std::optional(AnyStream());
  const absl::StatusOr<Lease> lease =
      stream ? offloader_->Acquire(unit.id, *stream) : offloader_->AcquireOnHost(unit.id);
  ASSERT_OK(lease);
  ++leases_;
  if (const Unit& inner = units_[Below(units_.size())]; may_nest && Below(6) == 0) {
    bool related = false;
    for (const auto& ours : unit.members) {
      for (const auto& theirs : inner.members)
        related = related || ours.first.whole == theirs.first.whole;
    }
    if (!related) RunUnit(inner, /*may_nest=*/false);
  }
  Work(*lease, unit, stream);
}

void OffloadingClient::Work(const Lease& lease, const Unit& unit,
                            const std::optional<Stream>& stream) {
  for (const auto& [storage, written] : unit.members) {
    const std::span<const std::byte> bytes = lease.bytes(storage.id);
    ASSERT_EQ(bytes.size(), storage.size);
    if (stream) {
      Expect(bytes.data(), std::string(storage.expected()), *stream);
    } else {
      Compare({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, storage.expected());
    }
    if (!written) continue;
    const size_t first = Below(storage.size);
    const std::span<std::byte> changed =
        lease.mutable_bytes(storage.id).subspan(first, 1 + Below(storage.size - first));
    const auto value = static_cast<std::byte>(Below(256));
    storage.whole->expected.replace(storage.offset + first, changed.size(), changed.size(),
                                    static_cast<char>(value));
    if (stream) {
      EXPECT_OK(
          runtime_.backend().Fill(stream->handle(), changed.data(), value, Bytes(changed.size())));
    } else {
      std::ranges::fill(changed, value);
    }
  }
}

void OffloadingClient::AccessFromHost() {
  if (storages_.empty()) return;
  const Storage& storage = storages_[Below(storages_.size())];
  const uint32_t choice = Below(5);
  if (choice == 0) {
    CheckContents(storage);
  } else if (choice == 1) {
    std::string bytes = RandomBytes(storage.size, Below(1 << 30));
    if (Below(2) == 0) {
      ASSERT_OK(offloader_->Discard(storage.id));
    }
    ASSERT_OK(offloader_->Write(storage.id, BytesOf(bytes)));
    storage.whole->expected.replace(storage.offset, storage.size, bytes);
  } else if (choice == 2) {
    ASSERT_OK(offloader_->Flush(storage.id));
    if (!storage.whole->written_back) return;
    Compare(std::string_view(storage.whole->home).substr(storage.offset, storage.size),
            storage.expected());
    storage.whole->home[storage.offset] = ++storage.whole->expected[storage.offset];
    ASSERT_OK(offloader_->Reload(storage.id));
  } else if (const absl::Status sent = offloader_->SendHome(storage.id); !sent.ok()) {
    EXPECT_TRUE(held_.has_value());
    EXPECT_ERROR(sent, kFailedPrecondition, "is held");
  }
}

void OffloadingClient::ChangeOrderOrHold() {
  if (units_.empty()) return;
  const Unit& any = units_[Below(units_.size())];
  const uint32_t choice = Below(4);
  if (choice == 0) {
    std::vector<UnitUse> order;
    for (const Unit& unit : std::span(units_).first(Below(units_.size() + 1)))
      order.emplace_back(unit.id);
    ASSERT_OK(offloader_->SetOrder(std::move(order)));
  } else if (choice < 3) {
    ASSERT_OK(offloader_->Prefetch(any.id));
  } else if (held_) {
    ASSERT_OK(offloader_->RemoveHold(*held_));
    held_.reset();
  } else if (habits_.holds) {
    ASSERT_OK(offloader_->Hold(any.name));
    held_ = any.name;
  }
}

void OffloadingClient::CheckContents(const Storage& storage) {
  std::string bytes(storage.size, '?');
  ASSERT_OK(offloader_->Read(storage.id, BytesOf(bytes)));
  Compare(bytes, storage.expected());
}

}  // namespace tidegate::test
