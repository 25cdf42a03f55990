# shellcheck shell=bash
# What the scripts here share.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${GGNET_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ggnet}
[[ $cache = /* ]] || cache=$PWD/$cache
export GGNET_CACHE=$cache
# If set, it names the host's CPU, and NumPy would use instructions that an emulated one lacks.
unset OPENBLAS_CORETYPE

fail() {
    echo "$*" >&2
    exit 1
}

# from_conda_forge FOLDER PACKAGE...: installs the packages, unless the folder already holds just those.
from_conda_forge() {
    local folder=$1 tool
    shift
    [ "$(cat "$folder/.packages" 2>/dev/null)" != "$*" ] || return 0
    tool=$(command -v micromamba || command -v mamba || command -v conda) ||
        fail "micromamba, mamba or conda is needed, to fetch these from conda-forge: $*"
    echo "Fetching into $folder: $*"
    rm -rf "$folder"
    "$tool" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
    echo "$*" >"$folder/.packages"
}

need_glslc() {
    PATH=${VULKAN_SDK:+$VULKAN_SDK/bin:}$PATH
    command -v glslc >/dev/null || fail "glslc is missing. On Debian and Ubuntu: apt install glslc"
}

# use_build_tools PYTHON: puts an environment with the tools that make wheels first on the PATH.
use_build_tools() {
    [ -x "$checkout/build/tools/bin/pip" ] || "$1" -m venv "$checkout/build/tools"
    PATH=$checkout/build/tools/bin:$PATH
    pip install --quiet auditwheel build 'cmake>=3.21' ninja patchelf scikit-build-core 'setuptools>=77'
}

enter_temporary_folder() {
    temporary=$(mktemp -d)
    trap 'rm -rf "$temporary"' EXIT
    cd "$temporary"
}
