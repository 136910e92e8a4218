# shellcheck shell=bash
# Puts the native PyTorch extension of embed/torch into a copy of the Python package.

# shellcheck source=scripts/bundle.sh
source "$ROOT/scripts/bundle.sh"
# shellcheck source=scripts/torch_headers.sh
source "$ROOT/scripts/torch_headers.sh"

# Leaves in the package folder $1 what it compiles for a PyTorch that it has no build for.
bundle_extension_sources() {
  local folder
  folder=$(realpath -m "$1/src")
  mkdir -p "$folder"
  (cd "$ROOT/embed" && find tidegate.h torch \( -name '*.h' -o -name '*.cc' \) \
    -exec cp --parents --target-directory="$folder" {} +)
}

# Builds the kind $2 for the release $3, unless that is cached, and leaves it in the package $1.
bundle_extension() {
  local minor=${3%.*} identity cached library problems
  library=$1/lib/torch/$minor/$2.so
  identity="$3 $(grep -E '^(gxx|sysroot|cuda-cudart)' "$PINS")"
  cached=$(CXX=$TOOLCHAIN/bin/g++ "$TOOLCHAIN/bin/python3" -IB \
    "$ROOT/embed/python/tidegate/torch/_compile.py" "$2" "$minor" "$identity" "$ROOT/embed" \
    "$CACHE/extensions" "$TORCH_HEADERS/$3" "$CUDA_HEADERS") || return
  install -D "$cached" "$library"
  "$TOOLCHAIN/bin/patchelf" --remove-rpath "$library"
  problems=$(versions_too_new "$library")
  [[ -z $problems ]] || die "$library would not load on Debian 12 or Ubuntu 22.04: $problems"
}

# Leaves in the package folder $1 a build of each kind for each pinned PyTorch, on all cores.
bundle_extensions() {
  local releases release kind job builds=() failed=0
  mapfile -t releases < <(torch_releases)
  ensure_torch_headers "${releases[@]}"
  echo "dev: building the extension for ${#releases[@]} versions of PyTorch" >&2
  for kind in pager cuda cpu; do
    for release in "${releases[@]}"; do
      if ((${#builds[@]} >= $(nproc))); then
        wait "${builds[0]}" || failed=1
        builds=("${builds[@]:1}")
      fi
      ((failed == 0)) || break 2
      bundle_extension "$1" "$kind" "$release" &
      builds+=($!)
    done
  done
  for job in "${builds[@]}"; do wait "$job" || failed=1; done
  ((failed == 0)) || die "the extension could not be built. The cause is above."
}
