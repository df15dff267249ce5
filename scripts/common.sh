# shellcheck shell=bash
# What the scripts share. FUSEL_PRESET names the CMake preset; it is "release" by default.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
preset=${FUSEL_PRESET:-release}
build_dir=$root/build/$preset
# shellcheck disable=SC2034  # The scripts that source this file use it.
mapfile -t modules < <(sed -n 's/^\([a-z]*\):.*/\1/p' "$root/cmake/modules.txt")
if ! command -v nvcc >/dev/null && [[ -x /usr/local/cuda/bin/nvcc ]]; then
  PATH=$PATH:/usr/local/cuda/bin
fi

# Each argument is PACKAGE:PROBE, where the probe is a command or a header that the package brings.
install_missing() {
  local entry probe missing=() sudo=()
  for entry; do
    probe=${entry#*:}
    command -v "$probe" >/dev/null || [[ -e /usr/include/$probe || -e /usr/local/include/$probe ]] ||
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
  folder=$root/build/python-$(basename "$1" .txt)
  install_missing python3-venv:none
  if ! cmp -s "$1" "$folder/installed"; then
    python3 -m venv "$folder" >&2 && "$folder/bin/pip" install -q -r "$1" >&2 &&
      cp "$1" "$folder/installed" || return 1
  fi
  echo "$folder"
}

# Builds the given targets, or everything. Its output goes to stderr.
build() {
  install_missing g++:g++ cmake:cmake ninja-build:ninja libeigen3-dev:eigen3 libfmt-dev:fmt \
    nlohmann-json3-dev:nlohmann libcli11-dev:CLI libgtest-dev:gtest libbenchmark-dev:benchmark
  [[ -e $build_dir/build.ninja ]] || cmake -S "$root" --preset "$preset" >&2
  cmake --build "$build_dir" --parallel "$(nproc)" --target "${@:-all}" >&2
}
