# shellcheck shell=bash
# ./dev gpu-check: a folder that runs the GPU checks on a machine with no toolchain.

# From a place in the bundle to its target.
declare -A GPU_CHECK_FILES=(
  [bin/bench]=//bench:bench
  [bin/conformance]=//tests/device:cuda_driver_test
  [bin/make_checkpoint]=//examples:make_checkpoint
  [bin/optimizer]=//tests/training:optimizer_test
  [bin/runtime]=//tests/cuda:runtime_test
  [bin/tidegate]=//tools:tidegate
  [bin/train_linear]=//examples/cublas:train_linear
  [stand-in/libcublas.so.13]=//tests/fake_cuda:libcublas.so.13
  [stand-in/libcuda.so.1]=//tests/fake_cuda:libcuda.so.1
)
GPU_CHECK_LIMIT_MIB=50

# Prints the toolchain's shared libraries that the given files load, directly or not.
toolchain_libraries() {
  LD_LIBRARY_PATH='' ldd "$@" | awk -v prefix="$TOOLCHAIN/" 'index($3, prefix) == 1 { print $3 }' |
    sort -u
}

# Whether one of the files needs more than gcc 12's runtime, which Debian 12 and Ubuntu 22.04 have.
needs_newer_runtime() {
  "$TOOLCHAIN/bin/x86_64-conda-linux-gnu-readelf" --version-info "$@" | awk '
    $2 == "Name:" {
      split($3, v, /[_.]/)
      if (v[1] == "GLIBCXX" && v[4] > 30 || v[1] == "CXXABI" && v[4] > 13) newer = 1
      if (v[1] == "GCC" && v[2] > 12) newer = 1
    }
    END { exit !newer }'
}

bundle_gpu_check() {
  local bundle=$ROOT/dist/gpu-check draft=$ROOT/dist/gpu-check.draft place target library file size
  local runtime=()
  build "${GPU_CHECK_FILES[@]}"
  rm -rf "$bundle" "$draft"
  mkdir -p "$draft"/{bin,lib,stand-in}

  for place in "${!GPU_CHECK_FILES[@]}"; do
    target=${GPU_CHECK_FILES[$place]#//}
    install "$ROOT/bazel-bin/${target/://}" "$draft/$place"
  done
  while read -r library; do
    case ${library##*/} in
      libstdc++.* | libgcc_s.*) runtime+=("$library") ;;
      *) install "$library" "$draft/lib" ;;
    esac
  done < <(toolchain_libraries "$draft"/*/*)
  if needs_newer_runtime "$draft"/*/*; then install "${runtime[@]}" "$draft/lib"; fi

  # The compiler put the toolchain on every search path, which would hide a missing library here.
  for file in "$draft"/*/*; do
    "$TOOLCHAIN/bin/x86_64-conda-linux-gnu-strip" --strip-debug "$file"
    "$TOOLCHAIN/bin/patchelf" --set-rpath "\$ORIGIN/../lib" "$file"
  done
  if ldd "$draft"/*/* 2>&1 | grep -F -e 'not found' -e "$TOOLCHAIN/" >&2; then
    die "$draft does not stand alone: see the libraries above."
  fi
  install "$ROOT/scripts/gpu_check_run.sh" "$draft/run"
  install -D --mode=644 --target-directory="$draft/traces" "$ROOT"/bench/traces/*.csv

  size=$(du --summarize --apparent-size --block-size=1M "$draft" | cut -f1)
  ((size < GPU_CHECK_LIMIT_MIB)) || die "$draft has $size MiB; the limit is $GPU_CHECK_LIMIT_MIB."
  mv "$draft" "$bundle"
  echo "$bundle has $size MiB. Copy it to a machine with a GPU, and start its \`run\` there."
}
