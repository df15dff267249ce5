# shellcheck shell=bash
# What the scripts share. FUSEL_PRESET names the CMake preset; it is "release" by default.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
preset=${FUSEL_PRESET:-release}
build_dir=$root/build/$preset
cache_dir=${XDG_CACHE_HOME:-$HOME/.cache}/fusel
# shellcheck disable=SC2034  # The scripts that source this file use it.
mapfile -t modules < <(sed -n 's/^\([a-z]*\):.*/\1/p' "$root/cmake/modules.txt")

# Each argument is PACKAGE, or PACKAGE:PROBE if a copy that apt does not know of will do. A probe is
# bin/COMMAND or include/HEADER.
install_missing() {
  local entry probe missing=() sudo=()
  for entry; do
    probe=${entry#*:}
    case $probe in
      bin/*) command -v "${probe#bin/}" >/dev/null && continue ;;
      include/*) [[ -e /usr/$probe || -e /usr/local/$probe ]] && continue ;;
    esac
    [[ $(dpkg-query -W -f '${db:Status-Status}' "${entry%%:*}" 2>/dev/null) == installed ]] ||
      missing+=("${entry%%:*}")
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing the missing packages: ${missing[*]}" >&2
  if ((EUID != 0)); then
    sudo=(sudo)
    [[ -t 0 ]] || sudo+=(--non-interactive)
  fi
  # An update can fail on one unrelated source and still be enough.
  "${sudo[@]}" apt-get update -qq >&2 || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2 && return
  echo "They could not be installed. Run this, and try again:" >&2
  echo "  sudo apt-get update && sudo apt-get install ${missing[*]}" >&2
  exit 1
}

# Prints the folder of a Python environment that has the requirements in the given file.
python_environment() {
  local folder
  folder=$cache_dir/python-$(basename "$1" .txt)
  install_missing python3-venv
  if ! cmp -s "$1" "$folder/installed"; then
    python3 -m venv "$folder" >&2 && "$folder/bin/pip" install -q --no-compile -r "$1" >&2 &&
      cp "$1" "$folder/installed" || return 1
  fi
  echo "$folder"
}

# unless_passed NAME COMMAND... runs a check, unless it has passed before on the same standard input,
# which is to be everything that it depends on.
unless_passed() {
  local record
  record=$cache_dir/passed/$1-$(sha256sum | cut -c-32)
  [[ -e $record ]] && echo "$1: skipped, as it has passed on the same files" >&2 && return
  "${@:2}" </dev/null || return
  mkdir -p "${record%/*}" && touch "$record"
}

# This has a CUDA build fetch what it lacks of cuDNN, or has only in an old version.
fetch_cudnn() {
  grep -q 'FUSEL_FETCH_CUDNN:BOOL=OFF' "$build_dir/CMakeCache.txt" || return 0
  python3 -m pip --version &>/dev/null || install_missing python3-pip
  cmake "$build_dir" -DFUSEL_FETCH_CUDNN=ON >&2
}

# Builds the given targets, or everything. Its output goes to stderr.
build() {
  install_missing g++:bin/g++ cmake:bin/cmake ninja-build:bin/ninja libeigen3-dev:include/eigen3 \
    libfmt-dev:include/fmt nlohmann-json3-dev:include/nlohmann libxxhash-dev:include/xxhash.h \
    libcli11-dev:include/CLI libgtest-dev:include/gtest libbenchmark-dev:include/benchmark \
    libtomlplusplus-dev:include/toml++ libopenmpi-dev:bin/mpicxx
  # Unless a preset is named, the programs are to run here, so other GPUs' kernels would be wasted.
  local flags=()
  [[ -n ${FUSEL_PRESET:-} ]] || flags=(-DFUSEL_CUDA_ARCHITECTURES=native)
  [[ -e $build_dir/build.ninja ]] || cmake -S "$root" --preset "$preset" "${flags[@]}" >&2
  fetch_cudnn
  # nproc obeys OMP_NUM_THREADS, which is meant for the programs and not for their build.
  cmake --build "$build_dir" --parallel "$(env -u OMP_NUM_THREADS nproc)" --target "${@:-all}" >&2
}

# Builds the wheel, and installs it beside PyTorch in the environment that $python_tools then names.
install_wheel() {
  # An isolated build has its tools at a new path each time, and so would start afresh. The folder
  # lies beside the preset's, so that ccache sees the same relative paths in both.
  local flags=(--no-build-isolation --check-build-dependencies -C build-dir="$build_dir-wheel")
  [[ -n ${FUSEL_PRESET:-} ]] || flags+=(-C cmake.define.FUSEL_CUDA_ARCHITECTURES=native)
  [[ $preset != strict ]] ||
    flags+=(-C cmake.define.FUSEL_WERROR=ON -C cmake.define.FUSEL_CUDA_ARCHITECTURES=90a-real)
  install_missing python3-dev
  python_tools=$(python_environment "$root/tests/python/tests.txt")
  "$python_tools/bin/pip" install -q --no-deps --force-reinstall "${flags[@]}" "$root"
}
