#!/bin/sh
# Run the tests, starting from only Python, git and a C++ compiler. Arguments go to pytest.
# The first run compiles llama.cpp into graft's cache folder; later runs reuse it.
set -eu
cd "$(dirname "$0")/.."

# Most of PyTorch is never imported, so bytecode is better written on first use than on install.
unset PYTHONDONTWRITEBYTECODE
pip() { .venv/bin/python -m pip --quiet "$@"; }

# On Linux, PyPI's PyTorch brings gigabytes of CUDA. Without a card, look for a CPU build: among
# pip's own sources, then in PyTorch's index. If neither has one, the install below takes PyPI's.
prefer_cpu_torch() {
    if [ "$(uname)" != Linux ] || command -v nvidia-smi || pip show torch; then return; fi
    pip install --no-compile "torch==2.13.0+cpu" ||
        pip install --no-compile --retries 0 --timeout 15 \
            --index-url https://download.pytorch.org/whl/cpu torch
}

if ! cmp -s pyproject.toml .venv/installed.toml; then
    "${PYTHON:-python3}" -m venv .venv
    prefer_cpu_torch >/dev/null 2>&1 || echo "Found no CPU build of PyTorch; taking PyPI's." >&2
    # Only llama-cpp-python's Python half is wanted, since build-fork makes the library. That
    # half-made wheel must stay out of pip's cache, where other projects would find it.
    SKBUILD_WHEEL_CMAKE=false .venv/bin/python -m pip install --quiet --no-compile --no-cache-dir \
        -e ".[dev]"
    pip install --no-compile --no-deps lm-eval==0.4.13  # an oracle, of which three files are read
    cp pyproject.toml .venv/installed.toml
fi

exec .venv/bin/python -m pytest "$@"
