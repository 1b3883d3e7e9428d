"""The data that ships with graft: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent

PATCHES = _ROOT / "patches"
RECIPES = _ROOT / "recipes"
LICENSE, NOTICE = _ROOT / "LICENSE", _ROOT / "NOTICE"
SAPLING_DONOR = _ROOT / "models" / "sapling-donor-Q4_K_M.gguf"
SAPLING_TRUNK = _ROOT / "models" / "sapling-trunk-PTQ1_0.gguf"
