// A paged storage's bytes: its home, its entry in the pager's offloader, or both.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_CONTENTS_H_
#define TIDEGATE_EMBED_TORCH_PAGER_CONTENTS_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "tidegate/tidegate.h"

namespace tidegate::pytorch {

class Pager;

class Contents {
 public:
  // In a mapped home. The offloader knows them only if the home is tracked.
  Contents(std::shared_ptr<Pager> pager, std::string name, const tg_home_info& home);
  // In whatever home the offloader gives them: at first in a file, or with no path, nowhere.
  Contents(std::shared_ptr<Pager> pager, std::string name, size_t size, const char* path,
           uint64_t offset);
  // Some of another's bytes, as a part in the offloader.
  Contents(std::shared_ptr<const Contents> whole, std::string name, size_t offset, size_t size);
  Contents(const Contents&) = delete;
  Contents& operator=(const Contents&) = delete;
  ~Contents();

  Pager& pager() const { return *pager_; }
  const std::string& name() const { return name_; }
  size_t size() const { return size_; }
  bool is_part() const { return whole_ != nullptr; }
  // Where a part starts in its whole.
  size_t offset() const { return offset_; }
  // Unset if the offloader does not know them.
  std::optional<tg_storage> id() const { return id_; }
  // Both are null if they have no mapped home.
  tg_home* home() const { return home_.get(); }
  std::byte* home_address() const { return home_address_; }

 private:
  void AddToOffloader(tg_storage_info info);

  const std::shared_ptr<Pager> pager_;
  const std::string name_;
  const size_t size_;
  const std::shared_ptr<const Contents> whole_;
  const size_t offset_ = 0;
  std::unique_ptr<tg_home, decltype(&tg_home_close)> home_{nullptr, tg_home_close};
  std::byte* home_address_ = nullptr;
  std::optional<tg_storage> id_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_CONTENTS_H_
