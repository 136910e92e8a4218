# shellcheck shell=bash
# Keeps $TOOLCHAIN equal to third_party/toolchain.txt.

PINS=$ROOT/third_party/toolchain.txt
# A copy of the pins that were last installed.
STAMP=$TOOLCHAIN/tidegate-pins.txt
# Exists while the installer runs, so finding it under the lock means that a run was cut short.
UNFINISHED=$CACHE/toolchain.unfinished
DISK_CACHE=$CACHE/bazel-disk-cache

MICROMAMBA_RELEASE=2.9.0-0
MICROMAMBA_URL=https://github.com/mamba-org/micromamba-releases/releases/download/$MICROMAMBA_RELEASE/micromamba-linux-64
MICROMAMBA_SHA256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
OWN_MICROMAMBA=$CACHE/micromamba-$MICROMAMBA_RELEASE/micromamba

download_micromamba() {
  local answer=${TIDEGATE_DOWNLOAD_MICROMAMBA:-} download=$OWN_MICROMAMBA.download
  if [[ -z $answer && -t 0 ]]; then
    read -r -p "No micromamba, mamba or conda was found. Download $MICROMAMBA_URL into $CACHE? [y/N] " answer
  fi
  [[ $answer == [1yY]* ]] ||
    die "the toolchain needs micromamba, mamba or conda, and none is on PATH." \
      "Install one, or set TIDEGATE_DOWNLOAD_MICROMAMBA=1 to download micromamba $MICROMAMBA_RELEASE."
  mkdir -p "${download%/*}"
  if command -v curl >/dev/null; then
    curl --fail --location --retry 3 --output "$download" "$MICROMAMBA_URL"
  else
    wget --output-document "$download" "$MICROMAMBA_URL"
  fi || die "cannot download $MICROMAMBA_URL. That needs curl or wget, and the network."
  if ! sha256sum --check --status <<<"$MICROMAMBA_SHA256  $download"; then
    rm "$download"
    die "$MICROMAMBA_URL does not have the SHA-256 $MICROMAMBA_SHA256, so it was deleted."
  fi
  chmod +x "$download"
  mv "$download" "$OWN_MICROMAMBA"
}

# Prints the installer's path. Shell hooks define these names as functions and set the variables.
find_installer() {
  local name
  for name in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}" "$OWN_MICROMAMBA"; do
    type -P "$name" && return
  done
  return 1
}

# Whether an installed package is now pinned to another version.
versions_changed() {
  [[ -f $STAMP ]] && awk -F= '
    /^#/ { next }
    NR == FNR { installed[$1] = $0; next }
    $1 in installed && installed[$1] != $0 { changed = 1 }
    END { exit !changed }' "$STAMP" "$PINS"
}

install_toolchain() {
  local installer verb=create status=0
  find_installer >/dev/null || download_micromamba
  installer=$(find_installer)

  if [[ -e $UNFINISHED && -d $TOOLCHAIN ]]; then
    echo "dev: the last install did not finish; starting again"
    chmod -R u+w "$TOOLCHAIN"
    rm -rf "$TOOLCHAIN"
  elif [[ -d $TOOLCHAIN/conda-meta ]]; then
    verb=install
  elif [[ -e $TOOLCHAIN ]]; then
    die "$TOOLCHAIN exists and is not a toolchain. Move it, or set TIDEGATE_CACHE to another folder."
  fi
  if versions_changed; then
    # Bazel does not see the compiler or the libraries change, and would keep their old output.
    bazel clean --expunge 9>&-
    if [[ -d $SANITIZED ]]; then chmod -R u+w "$SANITIZED"; fi
    rm -rf "$DISK_CACHE" "$SANITIZED"
  fi

  echo "dev: installing the toolchain (about 3 GB) in $TOOLCHAIN with $installer"
  # The stamp must say what was installed, even if the pins are edited meanwhile.
  cp "$PINS" "$CACHE/pins.txt"
  touch "$UNFINISHED"
  "$installer" "$verb" --yes --quiet --prefix "$TOOLCHAIN" --override-channels \
    --channel conda-forge --file "$CACHE/pins.txt" </dev/null || status=$?
  if ((status != 0)); then
    # An update that the installer refused, as for a mistyped pin, leaves the old toolchain whole.
    if [[ $verb == install ]] && ((status < 128)); then rm "$UNFINISHED"; fi
    die "$installer could not install $PINS (status $status). Its own message is above."
  fi
  mv "$CACHE/pins.txt" "$STAMP"
  rm "$UNFINISHED"
}

toolchain_is_current() {
  [[ ! -e $UNFINISHED && -f $STAMP && $(<"$STAMP") == "$(<"$PINS")" ]]
}

ensure_toolchain() {
  toolchain_is_current && [[ -s $CACHE/bazelrc ]] && return
  [[ $CACHE != *[[:space:]]* ]] ||
    die "the toolchain cannot live in \"$CACHE\". Set TIDEGATE_CACHE to a path without spaces."
  [[ $CACHE/ != "$ROOT"/* ]] ||
    die "Bazel would read $CACHE as source. Set TIDEGATE_CACHE to a folder outside the checkout."
  mkdir -p "$CACHE" || die "cannot create $CACHE. Set TIDEGATE_CACHE to a folder that you can write."
  (
    trap 'exit 130' INT TERM
    flock --nonblock 9 || { echo "dev: waiting for another install to finish" && flock 9; }
    echo "build --disk_cache=$DISK_CACHE" >"$CACHE/bazelrc"
    toolchain_is_current || install_toolchain
  ) 9>"$CACHE/toolchain.lock" >&2
}

# Keeps the environment $CACHE/$1 equal to third_party/$1.txt. Nothing that Bazel builds depends on
# one of these, so any change simply replaces it. Other arguments are the installer's.
ensure_environment() {
  local prefix=$CACHE/$1 pins=$ROOT/third_party/$1.txt installer
  # Exists from before the folder does, which marks that as ours, and is empty until all is there.
  local stamp=$prefix.installed
  (
    trap 'exit 130' INT TERM
    flock --nonblock 9 || { echo "dev: waiting for another install to finish" && flock 9; }
    if [[ -d $prefix ]] && cmp --silent "$stamp" "$pins"; then exit; fi
    [[ -e $stamp || ! -e $prefix ]] ||
      die "$prefix exists and is not ours. Move it, or set TIDEGATE_CACHE to another folder."
    find_installer >/dev/null || download_micromamba
    installer=$(find_installer)
    : >"$stamp"
    rm -rf "$prefix"
    echo "dev: installing third_party/$1.txt in $prefix with $installer"
    cp "$pins" "$prefix.txt"
    "$installer" create --yes --quiet --prefix "$prefix" --override-channels \
      --channel conda-forge --file "$prefix.txt" "${@:2}" </dev/null ||
      die "$installer could not install $pins (status $?). Its own message is above."
    mv "$prefix.txt" "$stamp"
  ) 9>"$prefix.lock" >&2
}
