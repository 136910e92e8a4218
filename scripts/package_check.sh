# shellcheck shell=bash
# ./dev package-check: uses the tarball, the wheel and the source as another project would, outside
# the checkout. Each check ends with the line "package-check: NAME passed" or "... failed".

# shellcheck source=scripts/package.sh
source "$ROOT/scripts/package.sh"

PACKAGE_CHECKS=(command pkg-config cmake isolation bazel wheel extensions pip-git)
CONSUMERS=$ROOT/tests/package

# Runs [NAME=VALUE...] COMMAND with nothing of this environment.
as_stranger() {
  env -i HOME="$scratch/home" PATH=/usr/local/bin:/usr/bin:/bin "$@"
}

# Runs a command, and fails unless a line of its output matches $1.
expect_line() {
  local output
  output=$(as_stranger "${@:2}")
  grep -qE "$1" <<<"$output" || die "$2 printed no line like $1, but: $output"
}

check_command() {
  check_stands_alone "$prefix" "$prefix"/bin/* "$prefix/lib/libtidegate.so"
  cp "$CONSUMERS/tiny.toml" .
  cp "$prefix/share/licenses/tidegate/LICENSE" corpus.txt
  # Through a link, as when it is put on PATH.
  ln -s "$prefix/bin/tidegate" .
  expect_line '"loss": ?[0-9]' ./tidegate train tiny.toml --output model --json
  expect_line '"device": ?"host"' ./tidegate stream model --device host --json
}

build_c_program() {
  local flags
  read -ra flags < <(as_stranger PKG_CONFIG_PATH="$prefix/lib/pkgconfig" \
    "$TOOLCHAIN/bin/pkg-config" --cflags --libs tidegate)
  cp "$CONSUMERS/pool.c" .
  as_stranger cc -std=c99 -pedantic -Wall -Wextra -Werror pool.c "${flags[@]}" -o pool
}

check_pkg-config() {
  local version
  build_c_program
  version=$(as_stranger PKG_CONFIG_PATH="$prefix/lib/pkgconfig" \
    "$TOOLCHAIN/bin/pkg-config" --modversion tidegate)
  expect_line "^tidegate $version filled 4096 bytes$" ./pool
}

check_cmake() {
  cp -r "$CONSUMERS/cmake" source
  as_stranger "$TOOLCHAIN/bin/cmake" -S source -B build -G Ninja \
    -DCMAKE_MAKE_PROGRAM="$TOOLCHAIN/bin/ninja" -DCMAKE_PREFIX_PATH="$prefix"
  as_stranger "$TOOLCHAIN/bin/cmake" --build build
  expect_line '^the arena held the vector$' build/arena
}

# The program brings the very libraries that the bundle was made from, so all their names would meet.
check_isolation() {
  build_c_program
  expect_line 'filled 4096 bytes$' LD_BIND_NOW=1 LD_DEBUG=bindings LD_DEBUG_OUTPUT=bindings \
    LD_PRELOAD="$(toolchain_libraries "$(built //embed:libtidegate.so)" | xargs)" ./pool
  cat bindings.* | awk -v prefix="$prefix/" '
    $2 == "binding" && $11 ~ /[Aa]bsl|hwy|io_uring|libdeflate/ {
      from = index($4, prefix) == 1
      to = index($7, prefix) == 1
      if (from != to) { print; crossed = 1 } else if (from) ours++; else theirs++
    }
    END { exit crossed || !ours || !theirs }' || die "the program and the library share a dependency."
}

# Runs [NAME=VALUE] and a Bazel command in the current folder, with the system's compiler.
strangers_bazel() {
  as_stranger JAVA_HOME="$TOOLCHAIN/lib/jvm" "$1" "$TOOLCHAIN/bin/bazel-real" --batch --nosystem_rc \
    --output_user_root="$TOOLCHAIN/share/bazel" --output_base="$scratch/bazel-output" "${@:2}"
}

# Makes the new folder $1 a git repository of the files as they are now, committed or not.
snapshot_source() {
  copy_source "$1"
  as_stranger git -C "$1" init --quiet
  as_stranger git -C "$1" add --all
  as_stranger git -C "$1" -c user.name=check -c user.email= commit --quiet --message=Snapshot
  as_stranger git -C "$1" tag snapshot
}

check_bazel() {
  local origin=$scratch/origin file
  snapshot_source "$origin"
  cp -r "$CONSUMERS/bazel/." .
  for file in *.in .bazelrc.in; do
    sed -e "s|@ORIGIN@|$origin|" -e "s|@TOOLCHAIN@|$TOOLCHAIN|" "$file" >"${file%.in}"
  done
  # With no toolchain to be found, the fetch of any dependency would fail.
  strangers_bazel TIDEGATE_TOOLCHAIN=/nonexistent build //:ordering
  expect_line '^released after the work, with our own Abseil$' bazel-bin/ordering
  strangers_bazel TIDEGATE_TOOLCHAIN="$TOOLCHAIN" build //:checksum //:public_targets
  expect_line '^cbf43926$' bazel-bin/checksum
}

# Installs with pip's arguments for the system's Python, and uses the result. conda's Python would
# bring a newer libstdc++, and so hide a need for one.
install_and_use() {
  ensure_environment wheel
  as_stranger python3 -m venv --without-pip venv
  "$CACHE/wheel/bin/python" -m pip --python venv/bin/python install --no-cache-dir "$@"
  as_stranger venv/bin/python -I "$CONSUMERS/wheel_check.py"
}

check_wheel() {
  local package
  install_and_use --no-index "$WHEEL"
  package=$(echo "$PWD"/venv/lib/python3*/site-packages/tidegate)
  check_stands_alone "$package" "$package"/{bin/tidegate,lib/libtidegate.so.0}
  if (cd "$ROOT" && setarch i686 "$CACHE/wheel/bin/python" -IB -m hatchling build --target=wheel \
    --directory="$OLDPWD") 2>refusal; then
    die "a wheel was built for i686."
  fi
  grep 'needs a 64-bit Python on Linux on x86-64 .* on i686' refusal
}

# Prints the names that the library $1 takes from others with no symbol version.
unversioned_imports() {
  binutils nm --dynamic --undefined-only "$1" | awk '$1 == "U" && $2 !~ /@/ { print $2 }'
}

check_extensions() {
  local release kind library others
  as_stranger python3 -m zipfile --extract "$WHEEL" .
  [[ -f tidegate/licenses/pytorch/LICENSE ]] || die "the wheel lacks PyTorch's licence."
  for release in $(torch_releases); do
    for kind in cpu cuda; do
      library=tidegate/lib/torch/${release%.*}/$kind.so
      [[ -f $library ]] || die "the wheel lacks $library."
      [[ -z $("$TOOLCHAIN/bin/patchelf" --print-rpath "$library") ]] ||
        die "$library has a search path."
      unversioned_imports "$library" | grep '^tg_' >/dev/null ||
        die "$library does not call Tidegate."
      others=$(unversioned_imports "$library" | grep '^cu' |
        grep -vxFf "$CONSUMERS/cuda_functions.txt" || true)
      [[ -z $others ]] || die "$library calls $others. See $CONSUMERS/cuda_functions.txt."
    done
  done
}

check_pip-git() {
  local before
  snapshot_source origin
  before=$(echo "$CACHE"/wheel-build.* "$TOOLCHAIN"/share/bazel/*)
  install_and_use "git+file://$PWD/origin"
  [[ $(echo "$CACHE"/wheel-build.* "$TOOLCHAIN"/share/bazel/*) == "$before" ]] ||
    die "pip's build left Bazel's output behind."
}

package_check() {
  local name status failed=0
  (($# > 0)) || set -- "${PACKAGE_CHECKS[@]}"
  for name; do
    [[ " ${PACKAGE_CHECKS[*]} " == *" $name "* ]] ||
      die "there is no check \"$name\". Use: ${PACKAGE_CHECKS[*]}."
  done
  scratch=$(mktemp -d "$CACHE/package-check.XXXXXX")
  trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
  mkdir "$scratch/home"
  for name in cc c++ git python3; do
    as_stranger which "$name" >/dev/null || die "this check needs the system's $name."
  done
  prefix=$scratch/moved
  # The other two start from the source.
  if printf '%s\n' "$@" | grep -vxE 'bazel|pip-git' >/dev/null; then
    package
    tar --extract --file="$TARBALL" --directory="$scratch"
    mv "$scratch"/tidegate-* "$prefix"
  fi
  for name; do
    mkdir -p "$scratch/$name"
    # Not under `if`, which would switch off `set -e` for the whole check.
    set +e
    (
      set -e
      cd "$scratch/$name"
      "check_$name"
    ) >"$scratch/log" 2>&1
    status=$?
    set -e
    if ((status == 0)); then
      echo "package-check: $name passed"
    else
      cat "$scratch/log" >&2
      echo "package-check: $name failed"
      failed=1
    fi
  done
  return "$failed"
}
