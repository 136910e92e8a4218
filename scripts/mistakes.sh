# shellcheck shell=bash
# Makes each mistake of tests/stress/mistakes.sh in a copy of the source, to show that the tests can
# fail.

# Calls a function for each record, with `title`, `target` and `test` set, and with `mutated` giving
# the new text of each file that the record edits. A record that no longer applies ends the program.
for_each_mistake() {
  local visit=$1 title='' target test
  local -A mutated
  # shellcheck disable=SC2329 # The records call these two.
  mistake() {
    if [[ -n $title ]]; then "$visit"; fi
    title=$1 target=$2 test=$3 mutated=()
    local package=${target%:*}
    grep -qrw --include='*.cc' "$test" "$ROOT/${package#//}" ||
      die "mistake \"$title\" names the test $test, which is not in $package"
  }
  # shellcheck disable=SC2329
  edit() {
    local file=$1 old=$2 new=$3 text
    text=${mutated[$file]-$(<"$ROOT/$file")}
    [[ $text == *"$old"* && $text != *"$old"*"$old"* ]] ||
      die "mistake \"$title\" no longer applies. Update tests/stress/mistakes.sh," \
        "since $file does not hold this exactly once: $old"
    mutated[$file]=${text/"$old"/"$new"}
  }
  # shellcheck source=/dev/null
  source "$ROOT/tests/stress/mistakes.sh"
  "$visit"
}

check_mistakes_apply() (
  for_each_mistake true
)

# Runs the current record's test on the copy, and prints passed, failed or what else happened.
outcome_in_copy() {
  local binary=${target#//} status=0
  binary=$ROOT/bazel-bin/${binary/://}
  build "$target" 2>"$log" || { echo "did not build" && return; }
  (cd "$binary.runfiles/tidegate" && timeout 120 "$binary" --gtest_filter="*.$test:*.$test/*") \
    >"$log" 2>&1 || status=$?
  if ((status == 0)) && grep -q '^\[       OK \]' "$log"; then
    echo passed
  elif ((status != 0 && status != 124)) && grep -q ': Failure$' "$log"; then
    # The mistake may go on to crash the program, once an assertion has failed.
    echo failed
  else
    echo "ended with status $status and no verdict"
  fi
}

pass_without_mistake() {
  local outcome
  outcome=$(outcome_in_copy)
  [[ $outcome == passed ]] && return
  cat "$log" >&2
  die "with no mistake made, $test $outcome"
}

fail_with_mistake() {
  local file outcome
  for file in "${!mutated[@]}"; do
    mv "$ROOT/$file" "$ROOT/$file.original"
    echo "${mutated[$file]}" >"$ROOT/$file"
  done
  outcome=$(outcome_in_copy)
  for file in "${!mutated[@]}"; do mv "$ROOT/$file.original" "$ROOT/$file"; done
  if [[ $outcome == failed ]]; then
    echo "caught: $title ($test)"
  else
    cat "$log" >&2
    echo "NOT CAUGHT: $title ($test $outcome)"
    missed=$((missed + 1))
  fi
}

make_mistakes() {
  scratch=$(mktemp -d "$CACHE/mistakes.XXXXXX")
  # The copy's Bazel server ends when its output goes.
  trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
  copy_source "$scratch/source"
  # The disk cache gives the copy all that the checkout has already compiled.
  # shellcheck disable=SC2034 # bazel() reads OUTPUT_BASE.
  local ROOT=$scratch/source OUTPUT_BASE=$scratch/output log=$scratch/log missed=0
  echo "building a copy of the source"
  for_each_mistake pass_without_mistake
  echo "with no mistake made, every named test passes"
  for_each_mistake fail_with_mistake
  ((missed == 0))
}
