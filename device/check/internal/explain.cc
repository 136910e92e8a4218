#include "tidegate/device/check/internal/explain.h"

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/internal/quote.h"

namespace tidegate::internal::check {
namespace {

using What = Annotation::What;

std::string_view Noun(What what) {
  switch (what) {
    case What::kAllocate:
      return "allocation";
    case What::kFree:
      return "free";
    case What::kBorrow:
      return "loan";
    case What::kRelease:
      return "release";
    case What::kRead:
      return "read";
    case What::kWrite:
      break;
  }
  return "write";
}

std::string Who(const Race::Access& access) {
  return access.stream ? absl::StrCat("stream ", Quote(*access.stream)) : "the host";
}

std::string Describe(const Race::Access& access) {
  return absl::StrFormat("%s of %s (%d bytes at %p) on %s, %s", Noun(access.what),
                         access.label.empty() ? "unlabelled memory" : Quote(access.label),
                         access.size.count(), access.address, Who(access),
                         access.where.line() == 0 ? "by a call of the backend"
                                                  : absl::StrCat("at ", access.where.file_name(),
                                                                 ":", access.where.line()));
}

}  // namespace

void Explain(Race& race) {
  const std::string_view earlier = Noun(race.earlier.what);
  const std::string_view later = Noun(race.later.what);
  std::string_view title;
  if (race.kind == Race::Kind::kUseAfterFree) {
    title = "memory is used after it was given back";
    race.remedy = absl::StrCat("The ", earlier, " must come after the ", later, ".");
  } else {
    title = race.kind == Race::Kind::kUnordered ? "nothing orders two uses of the same bytes"
                                                : "the host did not wait for work on these bytes";
    race.remedy =
        absl::StrCat("Before the ", later, ", ", Who(race.later), " must wait for a point of ",
                     Who(race.earlier), " after the ", earlier, ".");
    if (race.later.what == What::kAllocate) {
      absl::StrAppend(&race.remedy, " The old owner's free did not cover that stream.");
    }
  }
  race.message = absl::StrCat(title, "\n  earlier: ", Describe(race.earlier),
                              "\n  later:   ", Describe(race.later), "\n  ", race.remedy);
}

}  // namespace tidegate::internal::check
