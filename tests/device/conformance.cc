#include "tidegate/tests/device/conformance.h"

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>

#include "gtest/gtest.h"
#include "tidegate/tests/device/affine_body.h"
#include "tidegate/tests/device/affine_image.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

const Kernel kAffine{
    .name = "tg_test_affine",
    .host = [](const void* p) { Affine(*static_cast<const AffineParameters*>(p), 0, 1); },
    .cuda_image = internal::kAffineImage};

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GatedBackendTest);

void BackendTest::SetUp() {
  absl::StatusOr<std::shared_ptr<Backend>> backend = GetParam().open();
  if (GetParam().optional && absl::IsUnavailable(backend.status())) {
    GTEST_SKIP() << backend.status().message();
  }
  ASSERT_OK(backend);
  backend_ = *backend;
}

void BackendFixture::TearDown() {
  for (const StreamHandle stream : streams_) Finish(stream);
  for (; !releases_.empty(); releases_.pop_back()) EXPECT_OK(releases_.back()());
}

StreamHandle BackendFixture::NewStream(int device) {
  const StreamHandle stream = Must(backend_->CreateStream(device, "test"));
  streams_.push_back(stream);
  releases_.emplace_back([=, this] { return backend_->DestroyStream(stream); });
  return stream;
}

EventHandle BackendFixture::NewEvent(int device) {
  const EventHandle event = Must(backend_->CreateEvent(device));
  releases_.emplace_back([=, this] { return backend_->DestroyEvent(event); });
  return event;
}

EventHandle BackendFixture::NewTimedEvent(int device) {
  const EventHandle event = Must(backend_->CreateTimedEvent(device));
  releases_.emplace_back([=, this] { return backend_->DestroyEvent(event); });
  return event;
}

std::byte* BackendFixture::NewMemory(int device) {
  std::byte* address = Must(backend_->Allocate(device, kSize));
  releases_.emplace_back([=, this] { return backend_->Free(device, address, kSize); });
  return address;
}

std::span<uint32_t> BackendFixture::NewPinned(uint32_t value) {
  struct alignas(kSize.count()) Page {
    std::array<uint32_t, kWords> words;
  };
  const auto page = std::make_shared<Page>();
  page->words.fill(value);
  EXPECT_OK(backend_->Pin(reinterpret_cast<std::byte*>(page.get()), kSize));
  releases_.emplace_back(
      [=, this] { return backend_->Unpin(reinterpret_cast<std::byte*>(page.get()), kSize); });
  return page->words;
}

std::byte* BackendFixture::NewRange(Bytes size, int device) {
  std::byte* address = Must(backend_->Reserve(device, size));
  releases_.emplace_back([=, this] { return backend_->Unreserve(device, address, size); });
  return address;
}

std::byte* BackendFixture::NewMapped(int device) {
  const Bytes granule = Info(device).granule;
  std::byte* address = NewRange(granule, device);
  EXPECT_OK(backend_->Map(device, address, granule));
  releases_.emplace_back([=, this] { return backend_->Unmap(device, address, granule); });
  return address;
}

DeviceInfo BackendFixture::Info(int device) { return Must(backend_->DescribeDevice(device)); }

void BackendFixture::Await(EventHandle event) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!Must(backend_->QueryEvent(event))) {
    if (std::chrono::steady_clock::now() > deadline) {
      Die(absl::DeadlineExceededError("an event never completed"));
    }
    std::this_thread::yield();
  }
}

void BackendFixture::Finish(StreamHandle stream) {
  const EventHandle event = Must(backend_->CreateEvent(stream.device));
  EXPECT_OK(backend_->RecordEvent(event, stream));
  Await(event);
  EXPECT_OK(backend_->DestroyEvent(event));
}

absl::Status BackendFixture::LaunchAffine(StreamHandle stream, std::byte* words, uint32_t factor,
                                          uint32_t offset, Grid grid) {
  const AffineParameters parameters{.values = reinterpret_cast<uint32_t*>(words),
                                    .count = kWords,
                                    .factor = factor,
                                    .offset = offset};
  return backend_->Launch(stream, kAffine, grid, std::as_bytes(std::span(&parameters, 1)));
}

BackendFixture::Words BackendFixture::Read(StreamHandle stream, const std::byte* address) {
  Words words(kWords);
  EXPECT_OK(backend_->Copy(stream, words.data(), address, kSize));
  Finish(stream);
  return words;
}

BackendFixture::Words BackendFixture::All(uint32_t value) {
  Words words(kWords, value);
  return words;
}

}  // namespace tidegate::test
