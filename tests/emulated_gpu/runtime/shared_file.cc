#include "tidegate/tests/emulated_gpu/runtime/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::emulated_gpu {
namespace {

// As large as the address space.
constexpr off_t kFileSize = off_t{1} << 47;
constexpr uint64_t kPage = 4096;

int CreateFile() {
  const int descriptor = memfd_create("emulated-gpu", MFD_CLOEXEC);
  fake_cuda::Require(descriptor >= 0 && ftruncate(descriptor, kFileSize) == 0,
                     "cannot create the file that holds device memory");
  return descriptor;
}

}  // namespace

SharedRange OwnRange(uint64_t offset, uint64_t size) {
  static const int descriptor = CreateFile();
  return {getpid(), descriptor, offset, (size + kPage - 1) / kPage * kPage};
}

bool IsOwn(const SharedRange& range) { return range.process == getpid(); }

void* MapShared(const SharedRange& range, void* address) {
  const std::string path = absl::StrCat("/proc/", range.process, "/fd/", range.descriptor);
  const int descriptor = IsOwn(range) ? range.descriptor : open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  void* start = mmap(address, range.size, PROT_READ | PROT_WRITE,
                     MAP_SHARED | (address == nullptr ? 0 : MAP_FIXED), descriptor,
                     static_cast<off_t>(range.offset));
  if (!IsOwn(range)) close(descriptor);
  return start == MAP_FAILED ? nullptr : start;
}

void Discard(const SharedRange& range) {
  fake_cuda::Require(
      fallocate(range.descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(range.offset), static_cast<off_t>(range.size)) == 0,
      "cannot free pages of the file that holds device memory");
}

}  // namespace tidegate::emulated_gpu
