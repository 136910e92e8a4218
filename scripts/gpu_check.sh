# shellcheck shell=bash
# ./dev gpu-check: a folder that runs the GPU checks on a machine with no toolchain.

# shellcheck source=scripts/peers.sh
source "$ROOT/scripts/peers.sh"

# From a place in the bundle to its target.
declare -A GPU_CHECK_FILES=(
  [bin/bench]=//bench:bench
  [bin/conformance]=//tests/device:cuda_driver_test
  [bin/make_checkpoint]=//examples:make_checkpoint
  [bin/optimizer]=//tests/training:optimizer_test
  [bin/runtime]=//tests/cuda:runtime_test
  [bin/thrust_scan]=//examples/embed:thrust_scan
  [bin/tidegate]=//tools:tidegate
  [bin/train_linear]=//examples/cublas:train_linear
  [stand-in/libcublas.so.13]=//tests/fake_cuda:libcublas.so.13
  [stand-in/libcuda.so.1]=//tests/fake_cuda:libcuda.so.1
)
GPU_CHECK_LIMIT_MIB=50

# The peers get their own lib/, which keeps their PyTorch and CUDA runtime from the other checks.
bundle_peers() {
  gather_peers "$1"
  mkdir "$1/lib"
  mv "$1"/lib*.so* "$1/lib"
  bundle_libraries "$1/lib" "$1"/{peers,*.so,lib/libtidegate.so.0}
  check_stands_alone "$1" "$1"/{peers,*.so,stand-in/*}
}

# The package as the wheel has it, with the scripts that use it.
bundle_python() {
  install -D --mode=644 --target-directory="$1" "$ROOT"/bench/pytorch/*.py \
    "$ROOT/bench/offload_vs_accelerate.py" \
    "$ROOT"/tests/{embed/adapters/torch_{check,scenarios}.py,cuda/{offload,shared_pool}_check.py}
  (cd "$ROOT/embed/python" && find tidegate -name '*.py' -exec cp --parents -t "$1" {} +)
  bundle_core "$1/tidegate"
  # The bundle has the command already, in its own bin/.
  rm -r "${1:?}/tidegate/bin"
  bundle_extensions "$1/tidegate"
  bundle_extension_sources "$1/tidegate"
}

# The program finds its two libraries in ../lib.
bundle_jq() {
  ensure_environment jq
  install "$CACHE/jq/bin/jq" "$1/bin"
  install "$CACHE"/jq/lib/{libjq.so.1,libonig.so.5} "$1/lib"
  check_stands_alone "$1" "$1/bin/jq"
}

bundle_gpu_check() {
  local bundle=$ROOT/dist/gpu-check draft=$ROOT/dist/gpu-check.draft place size
  build "${GPU_CHECK_FILES[@]}" //embed:libtidegate.so
  rm -rf "$bundle" "$draft"
  mkdir -p "$draft"/{bin,stand-in}

  for place in "${!GPU_CHECK_FILES[@]}"; do
    install "$(built "${GPU_CHECK_FILES[$place]}")" "$draft/$place"
  done
  # This keeps the bundle within its limit. The test suites and the command keep their symbols.
  binutils strip "$draft"/bin/{bench,make_checkpoint,thrust_scan,train_linear}
  bundle_libraries "$draft/lib" "$draft"/*/*
  check_stands_alone "$draft" "$draft"/{bin,stand-in}/*
  bundle_peers "$draft/peers"
  bundle_python "$draft/python"
  bundle_jq "$draft"
  install "$ROOT/scripts/gpu_check_run.sh" "$draft/run"
  install "$ROOT/scripts/gpu_check_one.sh" "$draft/bin/check"

  size=$(du --summarize --apparent-size --block-size=1M "$draft" | cut -f1)
  ((size < GPU_CHECK_LIMIT_MIB)) || die "$draft has $size MiB; the limit is $GPU_CHECK_LIMIT_MIB."
  mv "$draft" "$bundle"
  echo "$bundle has $size MiB. Copy it to a machine with a GPU, and start its \`run\` there."
}
