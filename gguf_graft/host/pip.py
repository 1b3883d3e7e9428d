"""Downloads from the user's package index.

pip does the fetching, so its mirrors, certificates, proxies and logins all apply.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gguf_graft.errors import BuildError
from gguf_graft.host.programs import capture, telling_line
from gguf_graft.storage.temporary import scratch_folder

# `pip download` asks a source archive's build back end for its metadata. This one answers from
# PKG-INFO, so that no build tool is installed and none of the archive's code runs.
_METADATA_ONLY_BACKEND = """
import pathlib, shutil

def prepare_metadata_for_build_wheel(metadata_directory, config_settings=None):
    folder = pathlib.Path(metadata_directory, "{name}-{version}.dist-info")
    folder.mkdir()
    shutil.copyfile("PKG-INFO", folder / "METADATA")
    return folder.name
"""


def download_source_archive(package: str, version: str, sha256: str, target: Path) -> None:
    """Fetch a scikit-build-core project's source archive. pip checks the hash before unpacking."""
    with scratch_folder("pip", target.parent) as scratch:
        backend = scratch / "scikit_build_core"
        backend.mkdir()
        (backend / "__init__.py").touch()
        (backend / "build.py").write_text(
            _METADATA_ONLY_BACKEND.format(name=package.replace("-", "_"), version=version)
        )
        wanted = scratch / "requirements.txt"
        wanted.write_text(f"{package}=={version} --hash=sha256:{sha256}\n")
        options = ["--no-deps", "--no-build-isolation", "--no-binary", package]
        paths = filter(None, [str(scratch), os.environ.get("PYTHONPATH")])
        ok, output = _pip(
            ["download", *options, "-r", str(wanted), "-d", str(scratch / "got")],
            {"PYTHONPATH": os.pathsep.join(paths)},
        )
        if not ok:
            cause = (
                f"its sha256 is not the pinned {sha256}"
                if "DO NOT MATCH THE HASHES" in output
                else telling_line(output, "ERROR")
            )
            raise BuildError(
                f"cannot download {package} {version}: {cause}",
                "Check pip's index settings (`pip config list`), or fetch the source archive "
                "elsewhere and pass it with --source.",
            )
        next((scratch / "got").iterdir()).replace(target)


def install_wheels(requirements: Sequence[str], folder: Path) -> None:
    options = ["--no-deps", "--no-user", "--only-binary", ":all:", "--target", str(folder)]
    ok, output = _pip(["install", *options, *requirements], {})
    if not ok:
        raise BuildError(
            f"cannot install {' and '.join(requirements)}: {telling_line(output, 'ERROR')}",
            "Check pip's index settings (`pip config list`), or install the full CUDA toolkit.",
        )


def _pip(arguments: Sequence[str], env: Mapping[str, str]) -> tuple[bool, str]:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input"]
    with scratch_folder("pip") as scratch:  # pip leaves its own files behind when it is stopped
        return capture([*command, *arguments], env={**os.environ, **env, "TMPDIR": str(scratch)})
