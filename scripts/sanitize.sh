# shellcheck shell=bash
# ./dev sanitize: each sanitizer ends with the line "sanitize: NAME passed" or "... failed".

SANITIZED_TESTS=(//tests/sync/... //tests/memory/... //tests/stress:threads_test //tests/stress/offload:random_test)
SYMBOLIZER=$TOOLCHAIN/x86_64-conda-linux-gnu/bin/addr2line

# Runs a Bazel command with one of .bazelrc's sanitizer configurations. Those need clang, whose
# libFuzzer gcc lacks, and so have a server and outputs of their own.
sanitized() {
  local config=$1 command=$2 checkout OUTPUT_BASE COMPILER
  checkout=$(md5sum <<<"$ROOT")
  # shellcheck disable=SC2034 # bazel() reads it.
  OUTPUT_BASE=$SANITIZED/${checkout%% *}
  COMPILER=$SANITIZED/clang
  mkdir -p "$SANITIZED"
  cat >"$COMPILER.$$" <<END
#!/bin/sh
exec $TOOLCHAIN/bin/clang-22 --start-no-unused-arguments --target=x86_64-conda-linux-gnu \\
  --gcc-toolchain=$TOOLCHAIN --sysroot=$TOOLCHAIN/x86_64-conda-linux-gnu/sysroot \\
  -L$TOOLCHAIN/lib -Wl,-rpath,$TOOLCHAIN/lib --end-no-unused-arguments "\$@"
END
  chmod +x "$COMPILER.$$"
  mv "$COMPILER.$$" "$COMPILER"
  bazel "$command" --config="$config" --test_env="TSAN_SYMBOLIZER_PATH=$SYMBOLIZER" \
    --test_env="ASAN_SYMBOLIZER_PATH=$SYMBOLIZER" "${@:3}"
}

sanitize() {
  local config failed=0
  (($# > 0)) || set -- tsan asan
  for config; do
    [[ $config == [at]san ]] || die "there is no sanitizer \"$config\". Use tsan or asan."
  done
  for config; do
    if sanitized "$config" test --keep_going --build_tests_only "${SANITIZED_TESTS[@]}" \
      --test_env="TSAN_OPTIONS=halt_on_error=1 die_after_fork=0 suppressions='$ROOT/build/tsan.supp'"; then
      echo "sanitize: $config passed"
    else
      echo "sanitize: $config failed"
      failed=1
    fi
  done
  return "$failed"
}
