#include "tidegate/memory/cast.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/kernels/convert.h"
#include "tidegate/memory/kernels/convert_run.h"

namespace tidegate {

bool CanCast(Dtype to, Dtype from) { return internal::ChooseConversion(to, from).ok(); }

absl::Status Cast(Dtype to_dtype, std::span<std::byte> to, Dtype from_dtype,
                  std::span<const std::byte> from) {
  TG_ASSIGN_OR_RETURN(const internal::Conversion conversion,
                      internal::ChooseConversion(to_dtype, from_dtype));
  const size_t to_width = std::max(BitWidth(to_dtype) / 8, 1);
  const size_t from_width = std::max(BitWidth(from_dtype) / 8, 1);
  const size_t count = from.size() / from_width;
  if (count * from_width != from.size() || count * to_width != to.size()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot cast ", from.size(), " bytes of ", DtypeName(from_dtype), " into ", to.size(),
        " bytes of ", DtypeName(to_dtype), ": they must be the same whole number of elements"));
  }
  if (count == 0) return absl::OkStatus();
  const std::less<> before;
  if (before(to.data(), from.data() + from.size()) && before(from.data(), to.data() + to.size())) {
    return absl::InvalidArgumentError("the source and the target of a cast overlap");
  }
  internal::ConvertRun(conversion, to.data(), from.data(), count);
  return absl::OkStatus();
}

}  // namespace tidegate
