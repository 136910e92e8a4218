# shellcheck shell=bash
# ./dev bench-peers: installs PyTorch's and RMM's allocators, and runs bench/peers beside them.

# shellcheck source=scripts/bundle.sh
source "$ROOT/scripts/bundle.sh"

PEERS=$CACHE/peers
PEERS_PYPI=$CACHE/peers-pypi
# The shims, with every library that they load.
SHIMS=$CACHE/peers-shims

install_peers() {
  local pins=$ROOT/third_party/peers-pypi.txt
  CONDA_OVERRIDE_CUDA=13.0 ensure_environment peers --no-deps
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
    -shared -Wl,-z,defs -I"$SHIMS/include" "$ROOT/bench/peers/shims/$1.cc" -o "$SHIMS/$1.so" \
    "${@:2}" -isystem "$TOOLCHAIN/targets/x86_64-linux/include" -L"$SHIMS" -l:libcudart.so.13
}

build_shims() {
  local rmm=$PEERS_PYPI/librmm logger=$PEERS_PYPI/rapids_logger inputs file
  inputs=$(cd "$ROOT" && cat bench/peers/{contestant.h,shims/*} scripts/peers.sh \
    third_party/{peers,peers-pypi,toolchain}.txt | sha256sum)
  [[ -f $SHIMS/inputs && $(<"$SHIMS/inputs") == "$inputs" ]] && return
  install_peers
  rm -rf "$SHIMS"
  mkdir -p "$SHIMS/include"
  ln -s "$ROOT" "$SHIMS/include/tidegate"
  install "$PEERS"/lib/libc10{,_cuda}.so "$rmm/lib64/librmm.so" \
    "$logger/lib64/librapids_logger.so" "$TOOLCHAIN/lib/libcudart.so.13" "$SHIMS"
  build_shim malloc_async
  build_shim pytorch -isystem "$PEERS/include" -lc10_cuda -lc10
  build_shim rmm -isystem "$rmm/include" -isystem "$rmm/include/rapids" -isystem "$logger/include" \
    -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE -DNVTX_DISABLE \
    -DRMM_LOG_ACTIVE_LEVEL=RAPIDS_LOGGER_LOG_LEVEL_OFF -lrmm -lrapids_logger
  rm -r "$SHIMS/include"
  for file in "$SHIMS"/{malloc_async,pytorch,rmm}.so; do
    "$TOOLCHAIN/bin/patchelf" --force-rpath --set-rpath "\$ORIGIN" "$file"
  done
  sed -nE 's/^(libtorch|librmm)[^=]*=+([^=]+).*/\1: \2/p' "$ROOT"/third_party/peers{,-pypi}.txt \
    >"$SHIMS/versions"
  echo "$inputs" >"$SHIMS/inputs"
}

# Leaves the benchmark, and all that it looks for beside itself, in the folder $1.
gather_peers() {
  build //bench/peers //bench/peers:stand-in.so
  (
    flock 8
    build_shims >&2
    install -D --target-directory="$1" "$SHIMS"/*.so* "$SHIMS/versions" \
      "$(built //bench/peers:peers)" "$(built //bench/peers:stand-in.so)"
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
