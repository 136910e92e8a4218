#include "tidegate/torch/pager/contents.h"

#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

Contents::Contents(std::shared_ptr<Pager> pager, std::string name, const tg_home_info& home)
    : pager_(std::move(pager)), name_(std::move(name)), size_(home.size) {
  tg_storage_info info = {};
  Check(tg_home_open(pager_->homes(), &home, &info.home));
  home_.reset(info.home);
  void* address = nullptr;
  Check(tg_home_address(info.home, &address));
  home_address_ = static_cast<std::byte*>(address);
  if (home.untracked == 0) AddToOffloader(info);
}

Contents::Contents(std::shared_ptr<Pager> pager, std::string name, size_t size, const char* path,
                   uint64_t offset)
    : pager_(std::move(pager)), name_(std::move(name)), size_(size) {
  tg_storage_info info = {};
  info.path = path;
  info.offset = offset;
  AddToOffloader(info);
}

Contents::Contents(std::shared_ptr<const Contents> whole, std::string name, size_t offset,
                   size_t size)
    : pager_(whole->pager_),
      name_(std::move(name)),
      size_(size),
      whole_(std::move(whole)),
      offset_(offset) {
  tg_storage id = 0;
  Check(
      tg_offloader_add_part(pager_->offloader(), name_.c_str(), *whole_->id(), offset, size, &id));
  id_ = id;
}

Contents::~Contents() {
  if (!id_) return;
  // These fail only in a forked child and during exit, where the memory goes with the process.
  tg_offloader_discard(pager_->offloader(), *id_);
  tg_offloader_remove_storage(pager_->offloader(), *id_);
}

void Contents::AddToOffloader(tg_storage_info info) {
  info.struct_size = sizeof(info);
  info.name = name_.c_str();
  info.size = size_;
  tg_storage id = 0;
  Check(tg_offloader_add_storage(pager_->offloader(), &info, &id));
  id_ = id;
}

}  // namespace tidegate::pytorch
