# shellcheck shell=bash
# ./dev lint: every linter runs, and each ends with the line "lint: NAME passed" or "... failed".

# shellcheck source=scripts/abi.sh
source "$ROOT/scripts/abi.sh"
# shellcheck source=scripts/lint_extension.sh
source "$ROOT/scripts/lint_extension.sh"

# Prints the files under a folder, leaving out outputs and whatever the find(1) test matches.
files_under() {
  local folder=$1
  shift
  find "$folder" -mindepth 1 -type d \( -path ./dist -o -name '.*' ! -name .ci -o "$@" \) -prune \
    -o -type f -print
}

# Prints the files of the packages that hold the given targets, or with none given, all files.
files_to_lint() {
  local packages package
  if (($# == 0)); then
    files_under . -false
    return
  fi
  packages=$(bazel query --noshow_progress --output=package "set($*)") || return
  while read -r package; do
    files_under "./$package" -exec test -e '{}/BUILD.bazel' \;
  done <<<"$packages"
}

# Runs a command on the files on standard input, if there are any.
on_files() {
  xargs --no-run-if-empty --delimiter='\n' "$TOOLCHAIN/bin/$1" "${@:2}"
}

only_shell_scripts() {
  local file
  while read -r file; do
    if [[ $file == *.sh ]] || { [[ -x $file ]] && head -n 1 "$file" | grep -qE '^#!.*sh$'; }; then
      echo "$file"
    fi
  done
}

# Checks the files on standard input, if there are any, against the types of the real packages.
run_mypy() {
  local files
  files=$(cat)
  [[ -n $files ]] || return 0
  ensure_environment pytorch || return
  on_files mypy --cache-dir="$CACHE/mypy" --python-executable="$CACHE/pytorch/bin/python" <<<"$files"
}

run_clang_tidy() {
  local found targets
  # A query also finds the targets tagged "manual", which a wildcard in a build leaves out.
  found=$(bazel query --noshow_progress "kind('cc_.* rule', set(${*:-//...}))") || return
  [[ -n $found ]] || return 0
  mapfile -t targets <<<"$found"
  build --keep_going --aspects=//build:clang_tidy.bzl%clang_tidy --output_groups=clang_tidy \
    "${targets[@]}"
}

lint() {
  local files failed=0
  cd "$ROOT" || return
  files=$(files_to_lint "$@")

  check() {
    if "${@:2}"; then echo "lint: $1 passed"; else echo "lint: $1 failed" && failed=1; fi
  }
  check clang-format on_files clang-format --dry-run --Werror \
    < <(grep -E '\.(c|cc|cu|cuh|h)$' <<<"$files")
  # These ask for loads from the real rules_cc, which Bazel 7 does not need and the build does without.
  local exempt=-native-cc-binary,-native-cc-common,-native-cc-info,-native-cc-library,-native-cc-test
  exempt+=,-native-cc-toolchain,-native-cc-toolchain-suite
  check buildifier on_files buildifier -mode=check -lint=warn -warnings="$exempt" \
    < <(grep -E '/(BUILD|WORKSPACE)$|\.(bazel|bzl)$' <<<"$files")
  check shellcheck on_files shellcheck --external-sources < <(only_shell_scripts <<<"$files")
  check ruff on_files ruff check --no-cache --quiet < <(grep -E '\.pyi?$' <<<"$files")
  check ruff-format on_files ruff format --no-cache --check < <(grep -E '\.pyi?$' <<<"$files")
  check abi check_abi
  check mypy run_mypy < <(grep -E '\.py$' <<<"$files" | grep -v '^\./tests/')
  check clang-tidy run_clang_tidy "$@"
  if grep -q '^\./embed/torch/' <<<"$files"; then check clang-tidy-extension lint_extension; fi
  return "$failed"
}
