# shellcheck shell=bash
# ./dev stress: the long checks. Each part ends with the line "stress: PART passed" or "... failed".

# shellcheck source=scripts/mistakes.sh
source "$ROOT/scripts/mistakes.sh"
# shellcheck source=scripts/pytest.sh
source "$ROOT/scripts/pytest.sh"
# shellcheck source=scripts/sanitize.sh
source "$ROOT/scripts/sanitize.sh"
# shellcheck source=scripts/stress_pytorch.sh
source "$ROOT/scripts/stress_pytorch.sh"

stress_random() {
  local programs=${TIDEGATE_STRESS_PROGRAMS:-1000000} share first
  share=$(((programs + $(nproc) - 1) / $(nproc)))
  build //tests/stress/random:run
  for ((first = 0; first < programs; first += share)); do
    echo "$first $((programs - first < share ? programs - first : share))"
  done | xargs --max-args=2 --max-procs=0 "$ROOT/bazel-bin/tests/stress/random/run"
}

# Runs a test many times over, each time with another of GoogleTest's random seeds.
repeat_test() {
  bazel test "$1" --nocache_test_results --test_timeout=3600 \
    --test_arg=--gtest_repeat="${TIDEGATE_STRESS_REPEATS:-100}" --test_arg=--gtest_shuffle \
    --test_arg=--gtest_brief=1
}

stress_offload() {
  repeat_test //tests/stress/offload:random_test
}

stress_threads() {
  repeat_test //tests/stress:threads_test
}

stress_mistakes() {
  make_mistakes
}

stress_fuzz() {
  local work=$CACHE/fuzz fuzzer corpus parser failed=0
  sanitized asan build --show_result=0 //tests/stress/fuzz:fuzzer
  fuzzer=$(sanitized asan info bazel-bin)/tests/stress/fuzz/fuzzer
  for parser in $("$fuzzer" --write-seeds="$work"); do
    corpus=$work/$parser
    if ASAN_SYMBOLIZER_PATH=$SYMBOLIZER "$fuzzer" --parser="$parser" -timeout=20 -print_funcs=0 \
      -max_total_time="${TIDEGATE_STRESS_FUZZ_SECONDS:-60}" -artifact_prefix="$corpus-" "$corpus" \
      2>"$corpus.log"; then
      echo "$parser: $(tail -n 1 "$corpus.log")"
    else
      tail -n 60 "$corpus.log"
      echo "$parser: failed. To see it again: $fuzzer --parser=$parser FILE"
      failed=1
    fi
  done
  return "$failed"
}

stress_models() {
  (TIDEGATE_STRESS_MODEL_PROGRAMS=${TIDEGATE_STRESS_MODEL_PROGRAMS:-500} \
    run_pytest tests/python/test_{random_programs,total_random}.py --quiet)
  (run_pytest --device cpu --pretrained tests/python/test_quantised.py -k qlora --quiet)
}

stress_architectures() {
  ensure_environment pytorch
  use_model_libraries
  scratch=$(mktemp -d "$CACHE/architectures.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  use_checkout_package "$scratch"
  CXX=$TOOLCHAIN/bin/g++ cpu_python -B "$ROOT/tests/stress/architectures/sweep.py"
}

stress_pytorch() {
  check_pytorch_releases
}

stress() {
  local part name failed=0
  (($# > 0)) || set -- random offload threads mistakes fuzz models architectures pytorch
  for part; do
    [[ $(type -t "stress_$part") == function ]] ||
      die "there is no part \"$part\". docs/development.md lists them."
  done
  for name in "${!TIDEGATE_STRESS_@}"; do
    [[ ${!name} =~ ^[1-9][0-9]{0,8}$ ]] || die "$name must be a count above 0, not \"${!name}\""
  done
  for part; do
    # Inside a condition, `set -e` would not stop a part at its first error.
    set +e
    (set -e && "stress_$part")
    # shellcheck disable=SC2181
    if (($? == 0)); then echo "stress: $part passed"; else echo "stress: $part failed" && failed=1; fi
    set -e
  done
  return "$failed"
}
