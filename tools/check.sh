#!/bin/sh
# Run the tests, starting from only Python, git and a C++ compiler. Arguments go to pytest.
# The first run compiles llama.cpp into graft's cache folder; later runs reuse it.
set -eu
cd "$(dirname "$0")/.."

if ! cmp -s pyproject.toml .venv/installed.toml; then
    "${PYTHON:-python3}" -m venv .venv
    # Only llama-cpp-python's Python half is wanted, since build-fork makes the library. That
    # half-made wheel must stay out of pip's cache, where other projects would find it.
    SKBUILD_WHEEL_CMAKE=false .venv/bin/python -m pip install --quiet --no-cache-dir -e ".[dev]"
    cp pyproject.toml .venv/installed.toml
fi

exec .venv/bin/python -m pytest "$@"
