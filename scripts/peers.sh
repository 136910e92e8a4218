# shellcheck shell=bash
# ./dev bench-peers: installs PyTorch's and RMM's allocators, and runs bench/peers beside them.

# shellcheck source=scripts/emulated_gpu.sh
source "$ROOT/scripts/emulated_gpu.sh"
# shellcheck source=scripts/extensions.sh
source "$ROOT/scripts/extensions.sh"

PEERS_PYPI=$CACHE/peers-pypi
# The shims, with the peers' libraries that they load.
SHIMS=$CACHE/peers-shims

install_rmm() {
  local pins=$ROOT/third_party/peers-pypi.txt
  cmp --silent "$pins" "$PEERS_PYPI/pins.txt" && return
  ensure_environment wheel
  rm -rf "$PEERS_PYPI"
  "$CACHE/wheel/bin/python" -m pip install --quiet --root-user-action=ignore --no-deps \
    --only-binary=:all: --target="$PEERS_PYPI" --requirement="$pins" ||
    die "pip could not install $pins. Its own message is above."
  cp "$pins" "$PEERS_PYPI/pins.txt"
}

# Builds the shim $1 as a release of the peer would be built. The other arguments are flags.
build_shim() {
  echo "dev: building bench/peers/shims/$1.cc"
  "$TOOLCHAIN/bin/g++" -std=c++20 -O3 -DNDEBUG -Wall -Werror -fPIC -fno-semantic-interposition \
    -shared -Wl,-z,defs -I"$SHIMS/include/benchmark" "$ROOT/bench/peers/shims/$1.cc" \
    -o "$SHIMS/$1.so" "${@:2}" -isystem "$CUDA_HEADERS" -L"$SHIMS" -l:libcudart.so.13
}

# The folder $1 has Tidegate's library and extension.
build_shims() {
  local rmm=$PEERS_PYPI/librmm logger=$PEERS_PYPI/rapids_logger torch inputs
  inputs=$(cd "$ROOT" && cat bench/peers/{allocator_under_test.h,shims/*} scripts/peers.sh \
    embed/{tidegate.h,torch/extension.h} third_party/{peers-pypi,pytorch-cuda,toolchain}.txt |
    sha256sum)
  [[ -f $SHIMS/inputs && $(<"$SHIMS/inputs") == "$inputs" ]] && return
  install_rmm
  ensure_cuda_pytorch
  torch=$(echo "$CUDA_PYTORCH"/lib/python3.??/site-packages/torch)
  rm -rf "$SHIMS"
  mkdir -p "$SHIMS"/include/{benchmark,extension}
  ln -s "$ROOT" "$SHIMS/include/benchmark/tidegate"
  ln -s "$ROOT/embed" "$SHIMS/include/extension/tidegate"
  install "$torch"/lib/libc10{,_cuda}.so "$rmm/lib64/librmm.so" \
    "$logger/lib64/librapids_logger.so" "$TOOLCHAIN/lib/libcudart.so.13" "$SHIMS"
  build_shim malloc_async
  build_shim pytorch -isystem "$torch/include" -lc10_cuda -lc10
  build_shim tidegate -isystem "$torch/include" -lc10_cuda -lc10 -I"$SHIMS/include/extension" \
    -L"$1" -ltidegate_torch -l:libtidegate.so.0
  build_shim rmm -isystem "$rmm/include" -isystem "$rmm/include/rapids" -isystem "$logger/include" \
    -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE -DNVTX_DISABLE \
    -DRMM_LOG_ACTIVE_LEVEL=RAPIDS_LOGGER_LOG_LEVEL_OFF -lrmm -lrapids_logger
  rm -r "$SHIMS/include"
  look_beside "$SHIMS"/{malloc_async,pytorch,rmm,tidegate}.so
  sed -nE 's/^(torch|librmm-cu13)==/\1: /p' "$ROOT"/third_party/{peers-pypi,pytorch-cuda}.txt \
    >"$SHIMS/versions"
  echo "$inputs" >"$SHIMS/inputs"
}

# Makes the files look for their libraries in their own folder.
look_beside() {
  "$TOOLCHAIN/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN" "$@"
}

# Leaves the stand-in in the folder $1, as the runtime and as a driver that only depends on that.
gather_stand_in() {
  build //bench/peers:stand-in.so
  install -D "$(built //bench/peers:stand-in.so)" "$1/libcudart.so.13"
  "$TOOLCHAIN/bin/gcc" -shared -nostdlib -Wl,-soname,libcuda.so.1,--no-as-needed \
    "$1/libcudart.so.13" -o "$1/libcuda.so.1"
  look_beside "$1"/*
}

# Leaves in the folder $1 the library, and the wheel's extension for the peer's PyTorch.
gather_tidegate() {
  local minor release
  minor=$(sed -nE 's/^torch==([0-9]+[.][0-9]+).*/\1/p' "$ROOT/third_party/pytorch-cuda.txt")
  release=$(torch_releases | grep "^${minor}[.]") ||
    die "third_party/pytorch-headers.txt has no PyTorch $minor."
  ensure_torch_headers "$release"
  bundle_extension "$1" cuda "$release"
  mv "$1/lib/torch/$minor/cuda.so" "$1/libtidegate_torch.so"
  rm -r "${1:?}/lib"
  install "$(built //embed:libtidegate.so)" "$1/libtidegate.so.0"
}

# Leaves the benchmark, and all that it looks for beside itself, in the new or empty folder $1.
gather_peers() {
  build //bench/peers //embed:libtidegate.so
  gather_stand_in "$1/stand-in"
  gather_tidegate "$1"
  (
    flock 8
    build_shims "$1" >&2
    install --target-directory="$1" "$SHIMS"/*.so* "$SHIMS/versions" "$(built //bench/peers:peers)"
  ) 8>"$SHIMS.lock"
  install -D --mode=644 --target-directory="$1/traces" "$ROOT"/bench/traces/*.csv
}

bench_peers() {
  if [[ ${1:-} == --plot ]]; then
    ensure_environment plots
    exec "$CACHE/plots/bin/python" -I -B "$ROOT/bench/peers/plot.py" "${@:2}"
  fi
  # A copy, so that a build meanwhile does not change it under the run.
  scratch=$(mktemp -d "$CACHE/peers.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  gather_peers "$scratch"
  "$scratch/peers" "$@"
}
