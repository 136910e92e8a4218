# shellcheck shell=bash
# ./dev bench-pytorch: runs the benchmarks of bench/pytorch that need no GPU.

# shellcheck source=scripts/peers.sh
source "$ROOT/scripts/peers.sh"

bench_empty() {
  ensure_cuda_pytorch
  gather_stand_in "$scratch/stand-in"
  # Whatever asks for the driver or the runtime by its soname then gets the stand-in.
  LD_PRELOAD="$scratch/stand-in/libcudart.so.13 $scratch/stand-in/libcuda.so.1" \
    "$CUDA_PYTORCH/bin/python" "$ROOT/bench/pytorch/torch_empty.py" "$@"
}

bench_cpu() {
  local mallocs=$CACHE/mallocs
  ensure_environment mallocs
  [[ -n ${PYTHON:-} ]] || ensure_environment pytorch
  "$TOOLCHAIN/bin/g++" -std=c++20 -O2 -Wall -Werror -fPIC -fno-plt -shared \
    "$ROOT/bench/pytorch/mimalloc_override.cc" -o "$scratch/mimalloc.so" \
    -isystem "$mallocs/include" "$mallocs/lib/libmimalloc.so"
  # The compiler's own search path would lead to the toolchain's C++ runtime.
  "$TOOLCHAIN/bin/patchelf" --force-rpath --set-rpath "$mallocs/lib" "$scratch/mimalloc.so"
  "${PYTHON:-$CACHE/pytorch/bin/python}" "$ROOT/bench/pytorch/cpu_training.py" \
    --malloc jemalloc "$mallocs/lib/libjemalloc.so.2" \
    --malloc tcmalloc "$mallocs/lib/libtcmalloc_minimal.so.4" \
    --malloc mimalloc "$scratch/mimalloc.so" "$@"
}

bench_pytorch() {
  (($# == 0)) || [[ $1 == empty || $1 == cpu ]] ||
    die "bench-pytorch takes \"empty\" or \"cpu\", and then its options; or nothing, to run both."
  build //embed:libtidegate.so
  scratch=$(mktemp -d "$CACHE/bench-pytorch.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  # A copy, so that a build meanwhile does not change it under the run.
  export TIDEGATE_LIBRARY=$scratch/libtidegate.so
  cp "$(built //embed:libtidegate.so)" "$TIDEGATE_LIBRARY"
  # The package compiles its extension with $CXX, as the wheel's builds are compiled.
  export CXX=$TOOLCHAIN/bin/g++ PYTHONPATH=$ROOT/embed/python PYTHONDONTWRITEBYTECODE=1
  export PYTHONNOUSERSITE=1
  if (($# > 0)); then
    "bench_$1" "${@:2}"
  else
    bench_empty "$@"
    echo
    bench_cpu "$@"
  fi
}
