# shellcheck shell=bash
# What every part of ./dev needs: where things are, and how to call Bazel.

die() {
  echo "dev: $*" >&2
  exit 1
}

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
CACHE=$(realpath -m "${TIDEGATE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/tidegate}")
TOOLCHAIN=$CACHE/toolchain
# shellcheck disable=SC2034 # The other parts use it.
SANITIZED=$CACHE/sanitized
# A build that must leave the usual outputs alone sets these two.
OUTPUT_BASE=
COMPILER=$TOOLCHAIN/bin/gcc

# Runs Bazel in the checkout. The package's `bazel` script splits arguments at spaces, so this calls
# the program behind it, with the output root that the script would give: Bazel's helper programs
# find their libraries relative to that.
bazel() (
  cd "$ROOT" || exit
  export TIDEGATE_TOOLCHAIN=$TOOLCHAIN PATH=$TOOLCHAIN/bin:$PATH
  export JAVA_HOME=$TOOLCHAIN/lib/jvm CC=$COMPILER
  if [[ -n $OUTPUT_BASE ]]; then set -- --output_base="$OUTPUT_BASE" --max_idle_secs=300 "$@"; fi
  exec bazel-real --output_user_root "$TOOLCHAIN/share/bazel" --bazelrc="$CACHE/bazelrc" "$@"
)

# Builds targets and leaves standard output to the program that runs next.
build() {
  bazel build --show_result=0 "$@" >&2
}

# Copies the checkout's source into the new folder $1.
copy_source() {
  mkdir "$1"
  tar --create --directory="$ROOT" --exclude='./bazel-*' --exclude=./dist --exclude=./.git . |
    tar --extract --no-same-owner --directory="$1"
}
