# shellcheck shell=bash
# The wheel. hatchling makes it as pyproject.toml says, and packaging/hatch_build.py calls back here
# for its native files.

# shellcheck source=scripts/extensions.sh
source "$ROOT/scripts/extensions.sh"

# Builds with no server, in an output base that goes when this ends. Only the disk cache stays.
build_once() {
  OUTPUT_BASE=$(mktemp -d "$CACHE/wheel-build.XXXXXX")
  trap 'chmod -R u+w "$OUTPUT_BASE"; rm -rf "$OUTPUT_BASE"' EXIT
  trap 'exit 130' INT TERM HUP
  # The links in the checkout keep pointing at its usual output.
  bazel --batch build --show_result=0 --experimental_convenience_symlinks=ignore "$@" >&2
  BAZEL_BIN=$(echo "$OUTPUT_BASE"/execroot/*/bazel-out/k8-opt/bin)
}

# Fills the folder $1 with the native files of the Python package, and prints their platform tag.
wheel_files() {
  local folder glibc=${OLDEST_SYSTEM%% *} targets=(//tools:tidegate //embed:libtidegate.so)
  (($# == 1)) || die "wheel-files needs one folder."
  folder=$(realpath -m "$1")
  [[ ! -e $folder ]] || die "$folder exists. Name a new folder."
  # pip builds in a clone that it then deletes, for which Bazel would keep a server and an output base.
  if [[ -L $ROOT/bazel-bin ]]; then build "${targets[@]}"; else build_once "${targets[@]}"; fi
  bundle_core "$folder"
  bundle_licences "$folder/licenses" "$folder/lib/tidegate"
  bundle_extension_sources "$folder"
  # A build that pip starts is for one machine, which compiles the one extension that it needs.
  if [[ -n ${TIDEGATE_PREBUILD_EXTENSIONS:-} ]]; then
    bundle_extensions "$folder"
    cp -r "$ROOT/packaging/licenses/pytorch" "$folder/licenses"
    torch_releases | xargs printf 'pytorch         %-14spytorch/\n' >>"$folder/licenses/README.txt"
  fi
  # The manylinux of that glibc allows the rest of $OLDEST_SYSTEM too.
  glibc=${glibc#GLIBC_}
  echo "manylinux_${glibc/./_}_x86_64"
}

# Sets $WHEEL.
wheel() {
  build //tools:tidegate //embed:libtidegate.so
  ensure_environment wheel
  rm -f "$ROOT"/dist/tidegate-*.whl
  (cd "$ROOT" && TIDEGATE_PREBUILD_EXTENSIONS=1 \
    "$CACHE/wheel/bin/python" -IB -m hatchling build --target=wheel >/dev/null)
  WHEEL=$(echo "$ROOT"/dist/tidegate-*.whl)
  print_size "$WHEEL"
}
