#!/usr/bin/env bash
# Makes a virtual environment with Slotwise and enough of vLLM to run on a CPU (about 3.4 GB).
# The release of vLLM defaults to the newest that Slotwise supports.
# Fails if installing Slotwise changes the version of any package that was there.
set -euo pipefail

venv=${1:?usage: install.sh VENV [RELEASE]}
release=${2:-0.36.0}
"${PYTHON:-python3}" -m venv "$venv"
python=$(cd "$venv" && pwd)/bin/python
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# Most of these modules are never imported, so Python is left to compile those that are.
pip_install() { "$python" -m pip install --quiet --no-compile --no-warn-conflicts "$@"; }
uv_install() { "$python" -m uv pip install --quiet --no-cache "$@"; }
versions() { "$python" -m pip freeze --all --exclude slotwise | sort; }

# uv is several times quicker, but torch comes by pip, whose settings may choose a CPU build.
pip_install uv torch==2.13.0
# With its dependencies, vLLM would bring another torch and its GPU libraries.
uv_install --no-deps "vllm==$release"
"$python" - >"$scratch/requirements" <<'PYTHON'
from importlib.metadata import requires

LEFT_OUT = (
    "torch", "PyNv", "flashinfer", "tilelang", "nvidia", "nvtx",
    "fastsafetensors", "instanttensor", "quack", "tokenspeed", "humming",
)
for requirement in requires("vllm"):
    if "extra ==" not in requirement and not requirement.startswith(LEFT_OUT):
        print(requirement)
PYTHON
# torch is named again so that no requirement moves it. Triton would otherwise come only by way of xgrammar.
uv_install --requirements "$scratch/requirements" torch==2.13.0 triton matplotlib

versions >"$scratch/before"
pip_install --editable '.[paged,test]'
versions >"$scratch/after"
changed=$(comm -23 "$scratch/before" "$scratch/after")
if [ -n "$changed" ]; then
    printf 'Installing Slotwise replaced these:\n%s\n' "$changed" >&2
    exit 1
fi
echo "Installing Slotwise kept the versions of all $(wc -l <"$scratch/before") packages."
