# shellcheck shell=bash
# Makes programs and libraries that were built here run on a machine with no toolchain.

# The newest symbol versions that Debian 12 and Ubuntu 22.04 both have.
OLDEST_SYSTEM="GLIBC_2.35 GLIBCXX_3.4.30 CXXABI_1.3.13 GCC_12.0.0"
# What every such system has. Anything else must be in the bundle.
SYSTEM_LIBRARIES='^(lib(c|m|dl|rt|pthread|stdc[+][+]|gcc_s)|ld-linux-x86-64)[.]so[.]'
BAZEL_BIN=$ROOT/bazel-bin

binutils() {
  LC_ALL=C "$TOOLCHAIN/bin/x86_64-conda-linux-gnu-$1" "${@:2}"
}

# Prints the place of a Bazel target's output.
built() {
  local target=${1#//}
  echo "$BAZEL_BIN/${target/://}"
}

# Prints "NAME PATH" for each library that the files load, directly or not. One that is missing has
# the path "not".
loaded_libraries() {
  env -u LD_LIBRARY_PATH -u LD_PRELOAD LC_ALL=C ldd "$@" |
    sed -nE 's/^\t([^ ]+) => (not|.*) (found|\(0x[0-9a-f]+\))$/\1 \2/p' | sort -u
}

toolchain_libraries() {
  loaded_libraries "$@" | awk -v prefix="$TOOLCHAIN/" 'index($2, prefix) == 1 && !seen[$1]++ { print $2 }'
}

# Prints "LIBRARY VERSION" for each symbol version that the files need and the oldest system lacks.
versions_too_new() {
  binutils readelf --version-info --wide "$@" | awk -v oldest="$OLDEST_SYSTEM" '
    function family(version) { sub(/_.*/, "", version); return version }
    function rank(version, v) {
      split(version, v, /[_.]/)
      # One with no number, such as GLIBC_ABI_DT_RELR, is of no known age.
      return v[2] ~ /^[0-9]/ ? (v[2] * 1000 + v[3]) * 1000 + v[4] : 1e12
    }
    BEGIN { for (i = split(oldest, have); i > 0; i--) limit[family(have[i])] = rank(have[i]) }
    $4 == "File:" { library = $5 }
    $2 == "Name:" && family($3) in limit && rank($3) > limit[family($3)] { print library, $3 }' |
    sort -u
}

# Copies the toolchain's libraries that the files load into the folder $1, and makes them all look
# only there. The C++ runtime comes too only if the oldest system's will not do.
bundle_libraries() {
  local folder=$1 library file runtime=()
  shift
  mkdir -p "$folder"
  while read -r library; do
    if [[ ${library##*/} =~ $SYSTEM_LIBRARIES ]]; then
      runtime+=("$library")
    else
      install "$library" "$folder"
    fi
  done < <(toolchain_libraries "$@")
  if [[ -n $(versions_too_new "$@" "$folder"/*) ]]; then install "${runtime[@]}" "$folder"; fi

  # The compiler put the toolchain on every search path, which would hide a missing library here.
  # RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH, which often leads to an older libstdc++.
  for file in "$@" "$folder"/*; do
    binutils strip --strip-debug "$file"
    "$TOOLCHAIN/bin/patchelf" --force-rpath \
      --set-rpath "\$ORIGIN/$(realpath --relative-to="${file%/*}" "$folder")" "$file"
  done
}

# Gives the libraries in the folder $1 file and symbol names that nobody else has, and makes the
# files use those. The loader binds by name alone, so a program with an Abseil or a Highway of its
# own would otherwise get some of our functions, and we some of its.
isolate_libraries() {
  local folder=$1 library name file new_names renames=()
  shift
  [[ ! -e $folder/libstdc++.so.6 ]] ||
    die "a library must share its program's libstdc++, and these need more than $OLDEST_SYSTEM:" \
      "$(versions_too_new "$@" "$folder"/*)"
  # A template's instance may be in libstdc++ too. One that is taken from there keeps its name.
  new_names=$(binutils nm --dynamic "$@" "$folder"/* | awk -v folder="$folder/" '
    /:$/ { private = index($0, folder) == 1; next }
    NF < 2 { next }
    { split($NF, symbol, "@") }
    NF == 2 && symbol[2] ~ /^(GLIBC|CXXABI|GCC)/ { shared[symbol[1]] }
    NF == 3 && private && $2 != "A" { defined[symbol[1]] }
    END { for (name in defined) if (!(name in shared)) print name, name ".tidegate" }')
  for library in "$folder"/*; do
    name=${library##*/}
    name=libtidegate-${name#lib}
    renames+=(--replace-needed "${library##*/}" "$name")
    "$TOOLCHAIN/bin/patchelf" --set-soname "$name" "$library"
    mv "$library" "$folder/$name"
  done
  for file in "$@" "$folder"/*; do
    "$TOOLCHAIN/bin/patchelf" "${renames[@]}" "$file"
    "$TOOLCHAIN/bin/patchelf" --rename-dynamic-symbols /dev/stdin "$file" <<<"$new_names"
  done
}

# Ends the program unless the files need only the bundle $1 and the oldest system.
check_stands_alone() {
  local bundle file name path problems
  bundle=$(realpath "$1")
  shift
  problems=$(for file; do
    local -A bundled=()
    local libraries=()
    while read -r name path; do
      if [[ $path != not && $(realpath "$path") == "$bundle"/* ]]; then
        bundled[$name]=1 libraries+=("$path")
      elif [[ $path == not || $path == "$TOOLCHAIN"/* || ! $name =~ $SYSTEM_LIBRARIES ]]; then
        echo "$file: $name is not in the bundle"
      fi
    done < <(loaded_libraries "$file")
    while read -r name path; do
      [[ -v bundled[$name] ]] || echo "$file: it needs $path of $name"
    done < <(versions_too_new "$file" "${libraries[@]}")
    ldd -r "$file" 2>&1 | grep -F 'undefined symbol' || true
  done)
  [[ -z $problems ]] || die "$bundle would not run on Debian 12 or Ubuntu 22.04."$'\n'"$problems"
}

# Puts the command and the library, with their private libraries, in bin/ and lib/ of the folder $1.
bundle_core() {
  local command=$1/bin/tidegate library=$1/lib/libtidegate.so.0
  install -D "$(built //tools:tidegate)" "$command"
  install -D "$(built //embed:libtidegate.so)" "$library"
  bundle_libraries "$1/lib/tidegate" "$library" "$command"
  isolate_libraries "$1/lib/tidegate" "$library" "$command"
  check_stands_alone "$1" "$library" "$command"
}

print_size() {
  echo "$1 has $(du --apparent-size --block-size=1M "$1" | cut -f1) MiB."
}

# Leaves in the folder $1 the licences of the toolchain's libraries that were copied into the other
# folders, and of the packages that were compiled in, with a list of their versions.
bundle_licences() {
  local folder=$1 record package version licence
  shift
  mkdir -p "$folder"
  cp "$ROOT/packaging/licenses/README.txt" "$folder"
  while read -r record; do
    record=${record##*/}
    record=${record%-*}
    package=${record%-*} version=${record##*-} licence=${record%-*}
    case $package in libgcc | libgomp | libstdcxx) licence=gcc ;; esac
    [[ -d $ROOT/packaging/licenses/$licence ]] ||
      die "$package is in the bundle. Put its licence in packaging/licenses/$licence/."
    cp -r "$ROOT/packaging/licenses/$licence" "$folder"
    printf '%-16s%-20s%s/\n' "$package" "$version" "$licence"
  done < <(
    # By the file and not the soname, whose link may belong to another package.
    find "$@" -maxdepth 1 -type f -printf '%f\n' | sed 's/^libtidegate-/lib/' |
      (cd "$TOOLCHAIN/lib" && xargs realpath --relative-to=..) | sed 's/.*/"&"/' |
      grep -rlF --include='*.json' -f - "$TOOLCHAIN/conda-meta" | sort
    printf '%s\n' "$TOOLCHAIN"/conda-meta/{cli11,cuda-nvtx-dev,dlpack,nlohmann_json,range-v3,rapidjson,tomlplusplus}-[0-9]*.json
  ) >>"$folder/README.txt"
}
