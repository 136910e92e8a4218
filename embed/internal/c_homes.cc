// The C interface's mapped homes.

#include "tidegate/embed/internal/c_homes.h"

#include <fcntl.h>

#include <cerrno>
#include <string>
#include <utility>

#include "tidegate/device/host/host_backend.h"
#include "tidegate/io/held_files.h"
#include "tidegate/io/spill_file.h"
#include "tidegate/offload/internal/host/host_memory.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

absl::StatusOr<std::shared_ptr<MappedHome>> Open(MappedHomes& homes, const tg_home_info& info) {
  const Bytes size(info.size);
  if (info.path == nullptr) {
    const std::span contents(static_cast<const std::byte*>(info.contents),
                             info.contents != nullptr ? info.size : 0);
    return homes.New(size, {contents, info.in_memory != 0, info.untracked == 0});
  }
  if (info.contents != nullptr || info.in_memory != 0 || info.untracked != 0)
    return absl::InvalidArgumentError("a home with a path takes only an offset and a size");
  TG_ASSIGN_OR_RETURN(const FileRange range, FileRange::Open(info.path, info.offset, size));
  return homes.Of(range);
}

}  // namespace

tg_status tg_host_memory(uint64_t* limit, uint64_t* available) {
  return Guard([=] {
    if (limit != nullptr) *limit = HostMemoryLimit().count();
    if (available != nullptr) *available = AvailableHostMemory().count();
    return absl::OkStatus();
  });
}

tg_status tg_spill_file_open(const char* spill_dir, int32_t* descriptor) {
  return Guard(descriptor, [=]() -> absl::StatusOr<int32_t> {
    TG_ASSIGN_OR_RETURN(const std::shared_ptr<SpillFile> file,
                        SpillFile::Create(std::string(TextOf(spill_dir)), WarnOnStandardError));
    const int copy = fcntl(file->descriptor(), F_DUPFD_CLOEXEC, 0);
    if (copy < 0) return absl::ErrnoToStatus(errno, "the spill file");
    return copy;
  });
}

tg_status tg_homes_open(uint64_t memory_limit, const char* spill_dir, tg_homes** homes) {
  return Guard(homes, [=] {
    return home_sets.Add(std::make_unique<HomesHandle>(
        HomesHandle{MappedHomes({Bytes(memory_limit), std::string(TextOf(spill_dir))})}));
  });
}

tg_status tg_homes_open_within(tg_homes* outer, uint64_t memory_limit, const char* spill_dir,
                               tg_homes** homes) {
  return Guard(homes, [=]() -> absl::StatusOr<tg_homes*> {
    TG_ASSIGN_OR_RETURN(const HomesHandle* const handle, home_sets.Find(outer));
    return home_sets.Add(std::make_unique<HomesHandle>(HomesHandle{
        MappedHomes({Bytes(memory_limit), std::string(TextOf(spill_dir))}, handle->homes)}));
  });
}

tg_status tg_homes_close(tg_homes* homes) {
  return Guard([=] { return home_sets.Close(homes); });
}

tg_status tg_homes_usage(tg_homes* homes, uint64_t* in_memory, uint64_t* spilled) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const HomesHandle* const handle, home_sets.Find(homes));
    if (in_memory != nullptr) *in_memory = handle->homes.in_memory().count();
    if (spilled != nullptr) *spilled = handle->homes.spilled().count();
    return absl::OkStatus();
  });
}

tg_status tg_home_open(tg_homes* homes, const tg_home_info* info, tg_home** home) {
  return Guard(home, [=]() -> absl::StatusOr<tg_home*> {
    TG_ASSIGN_OR_RETURN(HomesHandle* const handle, home_sets.Find(homes));
    TG_RETURN_IF_ERROR(NotNull(info, "tg_home_info"));
    TG_ASSIGN_OR_RETURN(const tg_home_info given, ReadStruct(info, "tg_home_info"));
    TG_ASSIGN_OR_RETURN(auto opened, Open(handle->homes, given));
    return mapped_homes.Add(std::make_unique<HomeHandle>(HomeHandle{std::move(opened)}));
  });
}

tg_status tg_home_close(tg_home* home) {
  return Guard([=] { return mapped_homes.Close(home); });
}

tg_status tg_home_address(tg_home* home, void** address) {
  return Guard(address, [=]() -> absl::StatusOr<void*> {
    TG_ASSIGN_OR_RETURN(const HomeHandle* const handle, mapped_homes.Find(home));
    return handle->home->bytes().data();
  });
}

tg_status tg_home_check(const void* address) {
  return Guard([=] { return MappedHome::CheckAt(address); });
}

tg_status tg_file_keep_open(const char* path) {
  return Guard([=] { return path != nullptr ? KeepOpen(path) : IsNull("the path"); });
}

tg_status tg_home_trim(tg_home* home) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const HomeHandle* const handle, mapped_homes.Find(home));
    handle->home->Trim();
    return absl::OkStatus();
  });
}

tg_status tg_home_expect_writes(tg_home* home) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const HomeHandle* const handle, mapped_homes.Find(home));
    return handle->home->ExpectWrites();
  });
}
