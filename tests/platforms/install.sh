#!/usr/bin/env bash
# Unpacks other machines into a folder: install.sh FOLDER PYTHON. It changes nothing outside it.
# Needs Debian 12 on x86-64, and micromamba. Each part is made once; delete one to make it again.
set -euo pipefail
python=$(realpath --no-symlinks "$2")
mkdir -p "$1"
cd "$1"
NEWEST=3.15 WINDOWS=3.14

# debian FOLDER ARCHITECTURE INSTALLED PACKAGE...: with all that they need beyond those installed.
debian() {
  local state=$PWD/$1/apt
  local options=(-qq -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o "Dir::State=$state"
    -o "Dir::State::status=$3" -o "Dir::Cache=$state" -o APT::Sandbox::User=root)
  mkdir -p "$state"/{lists,archives}/partial
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --yes --download-only --reinstall --no-install-recommends "${@:4}"
  for package in "$state"/archives/*.deb; do dpkg --extract "$package" "$1"; done
  rm -r "$state"
}

conda() {
  micromamba create --quiet --yes --prefix "$PWD/$1" --override-channels -c conda-forge "${@:2}"
}

# wheels FOLDER VERSION PLATFORM...: the library's needs, with PYTHON's Numba, and pytest's.
wheels() {
  local platforms=("${@:3}") pins
  mapfile -t pins < <("$python" -m pip freeze | grep -E '^(llvmlite|numba)==')
  newest/bin/python -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    --no-compile --no-deps --only-binary :all: --target "$1" --python-version "$2" \
    "${platforms[@]/#/--platform=}" "${pins[@]}" ml_dtypes 'numpy<2.6' platformdirs pyyaml \
    pytest colorama iniconfig packaging pluggy pygments
}

tools() {
  debian tools amd64 /var/lib/dpkg/status qemu-user-static wine64 llvm-19
  # What Debian's own install would do: Wine's server is not in /usr, and zlib is marked as Wine's.
  ln --symbolic --force wineserver64 tools/usr/lib/wine/wineserver
  local zlib=tools/usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll
  cp tools/usr/x86_64-w64-mingw32/lib/zlib1.dll $zlib
  printf 'Wine builtin DLL\0' | dd of=$zlib bs=1 seek=64 conv=notrunc status=none
}

arm() {
  debian arm arm64 /dev/null python3 libstdc++6
  wheels arm/wheels 3.11 manylinux_2_{17,27,28}_aarch64 manylinux2014_aarch64
}

windows() {
  conda windows --platform win-64 "python=$WINDOWS"
  wheels windows/Lib/site-packages $WINDOWS win_amd64
}

newest() {
  conda newest "python=$NEWEST" pip
  wheels newest/wheels $NEWEST manylinux_2_{17,27,28}_x86_64 manylinux2014_x86_64
}

for part in newest tools arm windows; do
  if [ ! -e $part/installed ]; then
    rm -rf $part
    $part
    touch $part/installed
  fi
done
