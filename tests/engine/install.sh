#!/usr/bin/env bash
# Makes a virtual environment with Slotwise and enough of vLLM to run its host code on a CPU (about 3.4 GB).
set -euo pipefail

venv=${1:?usage: install.sh VENV}
"${PYTHON:-python3}" -m venv "$venv"
python=$(cd "$venv" && pwd)/bin/python
cd "$(dirname "$0")/../.."

"$python" -m pip install torch==2.13.0
# With its dependencies, vLLM would bring another torch and its GPU libraries.
"$python" -m pip install --no-deps vllm==0.33.0

requirements=$(mktemp)
trap 'rm -f "$requirements"' EXIT
"$python" - >"$requirements" <<'PYTHON'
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
"$python" -m pip install --requirement "$requirements" torch==2.13.0 triton matplotlib
"$python" -m pip install --editable '.[test]'
