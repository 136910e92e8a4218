#include "tidegate/offload/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/io/held_files.h"
#include "tidegate/offload/internal/checkpoint/gguf.h"
#include "tidegate/offload/internal/checkpoint/gguf_files.h"
#include "tidegate/offload/internal/checkpoint/safetensors.h"

namespace tidegate {
namespace {

namespace gguf = internal::gguf;
namespace safetensors = internal::safetensors;
using internal::File;

using internal::Quote;

namespace fs = std::filesystem;
using Tensors = std::vector<TensorInfo>;

constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::string_view kIndexSuffix = ".safetensors.index.json";

// Puts `path` in front of the result's error message, if there is one.
template <typename T>
absl::StatusOr<T> Within(const std::string& path, absl::StatusOr<T> result) {
  if (!result.ok()) return WithContext(result.status(), path);
  return result;
}

const TensorInfo* FindIn(const Tensors& sorted, std::string_view name) {
  const auto found = std::ranges::lower_bound(sorted, name, {}, &TensorInfo::name);
  return found != sorted.end() && found->name == name ? &*found : nullptr;
}

absl::StatusOr<Tensors> ReadSingleFile(const std::string& path) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Open(path));
  const std::shared_ptr<const FileInfo> info = internal::Hold(*file);
  TG_ASSIGN_OR_RETURN(const std::string start, file->ReadText(0, 64_B));
  TG_ASSIGN_OR_RETURN(const Bytes length,
                      Within(path, safetensors::ParseHeaderLength(start, info->size)));
  TG_ASSIGN_OR_RETURN(const std::string header,
                      file->ReadText(safetensors::kLengthSize.count(), length));
  TG_ASSIGN_OR_RETURN(Tensors tensors, Within(path, safetensors::ParseHeader(header, info->size)));
  for (TensorInfo& tensor : tensors) tensor.data.file = info;
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

absl::StatusOr<safetensors::Index> ReadIndex(const std::string& path) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Open(path));
  if (file->info().size > internal::kMaxHeaderSize) {
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": an index of ", file->info().size.count(),
                     " bytes is above the limit of ", internal::kMaxHeaderSize.count()));
  }
  TG_ASSIGN_OR_RETURN(const std::string text, file->ReadText(0, file->info().size));
  return Within(path, safetensors::ParseIndex(text));
}

// The index alone says which tensors the checkpoint has, and in which shard each is. A shard may
// hold others too, such as those of an older version whose other shards have been replaced.
absl::StatusOr<Tensors> ReadShards(const std::string& path) {
  TG_ASSIGN_OR_RETURN(const safetensors::Index index, ReadIndex(path));
  // The index may be a symbolic link, which is not resolved: in a Hugging Face cache, the shards
  // are beside the link and not beside its target.
  const fs::path folder = fs::path(path).parent_path();
  std::map<std::string_view, std::vector<std::string_view>> names_by_shard;
  for (const auto& [name, shard] : index) names_by_shard[shard].push_back(name);

  Tensors tensors;
  for (const auto& [shard, names] : names_by_shard) {
    const std::string shard_path = folder / shard;
    TG_ASSIGN_OR_RETURN(const Tensors in_shard,
                        Within(absl::StrCat(path, " lists a missing or unusable shard"),
                               ReadSingleFile(shard_path)));
    for (const std::string_view name : names) {
      const TensorInfo* const tensor = FindIn(in_shard, name);
      if (tensor == nullptr) {
        return absl::InvalidArgumentError(absl::StrCat(
            path, ": tensor ", Quote(name), " is not in ", shard_path,
            ", where the index puts it. Fetch the index and all shards from one version."));
      }
      tensors.push_back(*tensor);
    }
  }
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

// Returns the path of the index or of a file of the folder's checkpoint. Safetensors comes first.
absl::StatusOr<std::string> ChooseInFolder(const fs::path& folder) {
  std::set<std::string> indexes;
  std::set<std::string> files;
  // A split file is here once, under the name of its first part.
  std::set<std::string> ggufs;
  std::string other_format;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    // Hidden files are skipped, such as the "._" files that macOS leaves on other systems' disks.
    if (name.starts_with('.')) continue;
    if (absl::EndsWithIgnoreCase(name, kIndexSuffix)) indexes.insert(name);
    if (absl::EndsWithIgnoreCase(name, kFileSuffix)) files.insert(name);
    if (absl::EndsWithIgnoreCase(name, gguf::kSuffix)) ggufs.insert(gguf::FirstPartOf(name));
    for (const std::string_view suffix : {".bin", ".pt", ".pth", ".ckpt"}) {
      if (name.ends_with(suffix)) other_format = name;
    }
  }
  const std::string where = folder.string() + ": ";
  if (error) return absl::InvalidArgumentError(where + error.message());

  // The names that transformers saves under win over variants such as model.fp16.safetensors.
  if (files.contains("model.safetensors")) return folder / "model.safetensors";
  if (indexes.contains("model.safetensors.index.json")) {
    return folder / "model.safetensors.index.json";
  }
  const std::set<std::string>& unindexed = files.empty() ? ggufs : files;
  const std::set<std::string>& choices = indexes.empty() ? unindexed : indexes;
  if (choices.empty()) {
    return absl::NotFoundError(absl::StrCat(
        where, "the folder holds no ", kFileSuffix, " file, no ", kIndexSuffix, " and no ",
        gguf::kSuffix, " file.",
        other_format.empty()
            ? ""
            : absl::StrCat(" ", Quote(other_format), " is in another format; convert it.")));
  }
  const std::string& first = *choices.begin();
  if (&choices == &files && absl::StrContains(first, "-of-0")) {
    return absl::NotFoundError(absl::StrCat(where, Quote(first),
                                            " is a shard, but the folder has no ", kIndexSuffix,
                                            ". Fetch it, or name one file."));
  }
  if (choices.size() > 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(where, "the folder holds ", choices.size(), " checkpoints, such as ",
                     Quote(first), " and ", Quote(*choices.rbegin()), ". Name the one to use."));
  }
  return folder / first;
}

// A GGUF file is also known by its first bytes, since stores such as Ollama's drop the suffix.
absl::StatusOr<Tensors> ReadAnyFormat(const std::string& path) {
  if (absl::EndsWithIgnoreCase(path, ".json")) return ReadShards(path);
  if (absl::EndsWithIgnoreCase(path, gguf::kSuffix)) return gguf::ReadFiles(path);
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Open(path));
  TG_ASSIGN_OR_RETURN(const std::string magic, file->ReadText(0, Bytes(gguf::kMagic.size())));
  return magic == gguf::kMagic ? gguf::ReadFiles(path) : ReadSingleFile(path);
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path) {
  if (path.empty()) return absl::InvalidArgumentError("the checkpoint's path is empty");
  std::string chosen = path;
  if (std::error_code ignored; fs::is_directory(path, ignored)) {
    TG_ASSIGN_OR_RETURN(chosen, ChooseInFolder(path));
  }
  TG_ASSIGN_OR_RETURN(Tensors tensors, ReadAnyFormat(chosen));
  return Checkpoint(std::move(tensors));
}

const TensorInfo* Checkpoint::Find(std::string_view name) const { return FindIn(tensors_, name); }

Bytes Checkpoint::size() const {
  Bytes total;
  for (const TensorInfo& tensor : tensors_) total += tensor.data.length;
  return total;
}

}  // namespace tidegate
