# shellcheck shell=bash
# Keeps the c10 and ATen headers of each release in third_party/pytorch-headers.txt in the cache.

TORCH_HEADERS=$CACHE/pytorch-headers
# shellcheck disable=SC2034 # The parts that compile against these headers use it.
CUDA_HEADERS=$TOOLCHAIN/targets/x86_64-linux/include

# Prints the pinned releases, such as 2.9.1, oldest first.
torch_releases() {
  sed -nE 's/^torch==([0-9.]+) .*/\1/p' "$ROOT/third_party/pytorch-headers.txt"
}

# Leaves the headers of the release $1 in $TORCH_HEADERS/$1.
download_torch_headers() {
  local draft=$TORCH_HEADERS/draft python=$CACHE/wheel/bin/python
  echo "dev: downloading the headers of PyTorch $1"
  rm -rf "$draft"
  mkdir "$draft"
  grep "^torch==$1 " "$ROOT/third_party/pytorch-headers.txt" >"$draft/pin.txt"
  "$python" -m pip download --quiet --no-cache-dir --no-deps --only-binary=:all: \
    --platform=macosx_14_0_arm64 --python-version=3.12 --requirement="$draft/pin.txt" \
    --dest="$draft" || die "pip could not download PyTorch $1. Its own message is above."
  "$python" -I - "$draft"/*.whl "$draft" <<'END' || die "cannot unpack PyTorch $1 in $draft."
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[1])
wanted = tuple(f"torch/include/{folder}/" for folder in ("ATen", "c10", "torch/headeronly"))
wheel.extractall(sys.argv[2], [name for name in wheel.namelist() if name.startswith(wanted)])
END
  # This generated header is the only one that the wheels for Linux add, and this is all it says.
  echo '#define C10_CUDA_BUILD_SHARED_LIBS' >"$draft/torch/include/c10/cuda/impl/cuda_cmake_macros.h"
  rm -rf "${TORCH_HEADERS:?}/$1"
  mv "$draft/torch/include" "$TORCH_HEADERS/$1"
  rm -rf "$draft"
}

# Downloads the headers of those of the given releases that the cache lacks.
ensure_torch_headers() {
  local release
  ensure_environment wheel || return
  mkdir -p "$TORCH_HEADERS"
  (
    flock 9
    for release; do
      [[ -d $TORCH_HEADERS/$release/ATen ]] || download_torch_headers "$release"
    done
  ) 9>"$TORCH_HEADERS.lock" >&2
}
