# shellcheck shell=bash
# ./dev package: a tarball that works wherever it is unpacked, and the wheel. See docs/install.md.

# shellcheck source=scripts/wheel.sh
source "$ROOT/scripts/wheel.sh"

# An adapter's header that includes the C++ API is for Bazel projects alone.
install_headers() {
  local header
  for header in "$ROOT"/embed/{tidegate.h,adapters/*.h}; do
    if ! grep -qP '^#include "(absl/|tidegate/(?!tidegate\.h|adapters/))' "$header"; then
      install -D --mode=644 "$header" "$1/include/tidegate/${header#"$ROOT"/embed/}"
    fi
  done
}

# Fills the folder $1, for the version $2.
fill_prefix() {
  local prefix=$1 version=$2 template
  local training=$1/bin/tidegate-training
  bundle_core "$prefix"
  ln -s libtidegate.so.0 "$prefix/lib/libtidegate.so"
  install "$(built //tools:tidegate-training)" "$training"
  # oneDNN needs a newer libstdc++, which nothing else may find.
  bundle_libraries "$prefix/lib/tidegate-training" "$training"
  check_stands_alone "$prefix" "$training"

  install_headers "$prefix"
  mkdir -p "$prefix/lib/cmake/tidegate" "$prefix/lib/pkgconfig"
  for template in pkgconfig/tidegate.pc cmake/tidegate/tidegate-config{,-version}.cmake; do
    sed "s/@VERSION@/$version/" "$ROOT/packaging/${template##*/}" >"$prefix/lib/$template"
  done
  bundle_licences "$prefix/share/licenses/tidegate" "$prefix"/lib/tidegate{,-training}
  cp "$ROOT/LICENSE" "$prefix/share/licenses/tidegate"
}

# Sets $TARBALL and $WHEEL.
package() {
  local version name draft=$ROOT/dist/package.draft
  build //tools:tidegate //tools:tidegate-training //embed:libtidegate.so
  version=$("$(built //tools:tidegate)" --version)
  version=${version#tidegate }
  name=tidegate-$version-linux-x86_64
  TARBALL=$ROOT/dist/$name.tar.gz
  rm -rf "$draft" "$ROOT"/dist/tidegate-*.tar.gz
  fill_prefix "$draft/$name" "$version"
  tar --create --gzip --sort=name --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX \
    --file="$draft/tarball" --directory="$draft" "$name"
  mv "$draft/tarball" "$TARBALL"
  rm -rf "$draft"
  print_size "$TARBALL"
  wheel
}
