#include "tidegate/offload/internal/checkpoint/foreign_file.h"

#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tidegate::internal {
namespace {

constexpr std::string_view kConvert = "Convert it, or download the model as .safetensors or .gguf.";
constexpr std::string_view kUnpack = "Unpack it first.";
constexpr std::string_view kDownload = "The download failed; fetch the file itself again.";

struct Signature {
  std::string_view start;
  std::string_view what;
  std::string_view advice;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the file."},
    {"PK\x03\x04", "a zip archive, such as a PyTorch pickle (.bin, .pt)", kConvert},
    {"\x80\x02", "a Python pickle", kConvert},
    {"\x80\x03", "a Python pickle", kConvert},
    {"\x80\x04", "a Python pickle", kConvert},
    {"\x80\x05", "a Python pickle", kConvert},
    {"GGUF", "a GGUF file", "Name it directly, with no index."},
    {"lmgg", "a GGML file, which GGUF has replaced", kConvert},
    {"fmgg", "a GGMF file, which GGUF has replaced", kConvert},
    {"tjgg", "a GGJT file, which GGUF has replaced", kConvert},
    {"\x89HDF", "an HDF5 file", kConvert},
    {"\x93NUMPY", "a NumPy array", kConvert},
    {"\x1f\x8b", "a gzip archive", kUnpack},
    {"\x28\xb5\x2f\xfd", "a Zstandard archive", kUnpack},
    {"<!doctype", "an HTML page", kDownload},
    {"<html", "an HTML page", kDownload},
    {"<?xml", "an XML page", kDownload},
    {"\xff\xfe", "UTF-16 text", "Save an index as UTF-8."},
    {"\xfe\xff", "UTF-16 text", "Save an index as UTF-8."},
});

}  // namespace

absl::Status RefuseForeignFile(std::string_view start, std::string_view expected) {
  if (start.empty()) {
    return absl::InvalidArgumentError("the file is empty. Download or copy it again.");
  }
  start = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, "\xef\xbb\xbf"));
  for (const Signature& signature : kSignatures) {
    if (absl::StartsWithIgnoreCase(start, signature.start)) {
      return absl::InvalidArgumentError(absl::StrCat("this is ", signature.what, ", not a ",
                                                     expected, " checkpoint. ", signature.advice));
    }
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
