#include "tidegate/tools/cli/hand_over.h"

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/tools/cli/signals.h"

namespace tidegate::tools {

absl::Status HandOver(std::span<const std::string> words) {
  std::error_code error;
  // Unlike argv[0], this leads past PATH and any symbolic links.
  std::filesystem::path path = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error) {
    return absl::UnavailableError("cannot find this program's own folder: " + error.message());
  }
  std::vector<std::string> arguments = {path.replace_filename("tidegate-training")};
  arguments.insert(arguments.end(), words.begin(), words.end());
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  // Until the other executable has set its own handlers, an interrupt would kill it.
  BlockInterrupts();
  execv(path.c_str(), argv.data());
  const std::string cause = std::generic_category().message(errno);
  return absl::UnavailableError(absl::StrCat(
      words.front(), " comes with the tarball (`./dev package`), not the Python wheel. It needs ",
      path.string(), ", which cannot be run: ", cause,
      ". From the tarball, keep both programs in one folder; in a checkout, `./dev build` builds "
      "both."));
}

}  // namespace tidegate::tools
