"""The licences and notices that go with what a bundle holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gguf_graft import assets
from gguf_graft.bundle.validation import LICENSES, PROGRAMS, SOURCE
from gguf_graft.engine.portable import Runtime
from gguf_graft.findings import Finding
from gguf_graft.host.programs import capture

_SYSTEM = Path("/usr/share")
_GCC = re.compile(r"lib(stdc\+\+|gcc_s|gomp|atomic)\.so")
_GCC_TEXTS = (
    *("doc/libstdc++6/copyright", "common-licenses/GPL-3"),  # Debian and Ubuntu
    *("licenses/libgcc/*", "licenses/gcc-libs/*", "licenses/spdx/GPL-3.0-or-later.txt"),
)
_GCC_TERMS = (
    "GCC's runtime, unchanged. GNU GPL 3 or later with the GCC Runtime Library Exception 3.1 "
    "(https://www.gnu.org/licenses/gcc-exception-3.1.html). Source: https://gcc.gnu.org"
)
_CUDA = re.compile(r"lib(cudart|cublas|cublasLt)\.so")
_CUDA_TEXTS = (
    *("EULA.txt", "LICENSE"),  # of a toolkit; the others are of wheels
    *("nvidia_{}*.dist-info/**/License.txt", "dist-info/nvidia_{}*/**/License.txt"),
)
_CUDA_DEPTH = 4
_CUDA_TERMS = (
    "NVIDIA's, unchanged, under the CUDA Toolkit EULA (https://docs.nvidia.com/cuda/eula/)"
)
_IN_SOURCE = ("LICENSE", "licenses/*", "vendor/**/LICENSE*")
_IN_COMMENT = "ggml/src/ggml-cpu/llamafile/sgemm.cpp"


@dataclass
class Licensing:
    """Texts by their paths in the bundle, and the paragraphs of its NOTICE."""

    files: dict[str, bytes] = field(default_factory=dict)
    paragraphs: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def notice(self) -> bytes:
        return ("\n\n".join(self.paragraphs) + "\n").encode()

    def add_model(self, identifier: str | None, texts: Sequence[Path]) -> None:
        if not texts and identifier == "apache-2.0":
            texts = [assets.LICENSE]
        named = f" ({identifier})" if identifier else ""
        self._add("the weights", f"their own licence{named}", "model", texts, " (--license FILE)")

    def add_runtime(self, runtime: Runtime) -> None:
        for path in (path for pattern in _IN_SOURCE for path in runtime.source.glob(pattern)):
            name = "-".join(path.relative_to(runtime.source).parts[-2:]).removeprefix("licenses-")
            self.files[f"{LICENSES}llama.cpp/{name}"] = path.read_bytes()
        comment = (runtime.source / _IN_COMMENT).read_bytes().partition(b"\n\n")[0]
        self.files[f"{LICENSES}llama.cpp/tinyBLAS-LICENSE"] = re.sub(rb"(?m)^// ?", b"", comment)
        self.paragraphs.append(
            f"For llama-server and its own libraries in {PROGRAMS}: llama.cpp, MIT License, with "
            f"the code that it vendors. {SOURCE} names its revision. See {LICENSES}llama.cpp/."
        )
        changes = f"the patches in {SOURCE}, and serve.sh" if runtime.series else "serve.sh"
        self._add(changes, "graft, Apache License 2.0", "graft", [assets.LICENSE, assets.NOTICE])

        gcc, cuda = (list(filter(kind.match, runtime.borrowed)) for kind in (_GCC, _CUDA))
        if gcc:
            texts = [path for pattern in _GCC_TEXTS for path in sorted(_SYSTEM.glob(pattern))]
            self._add(", ".join(gcc), _GCC_TERMS, "gcc", texts)
        if cuda:
            texts = [text for name in cuda for text in _cuda_text(runtime.files[name])]
            self._add(", ".join(cuda), _CUDA_TERMS, "cuda", texts)
        if others := [name for name in runtime.borrowed if name not in gcc + cuda]:
            self._add(", ".join(others), "copied from the system that made the bundle", "", [])

    def _add(
        self, what: str, terms: str, folder: str, texts: Sequence[Path], hint: str = ""
    ) -> None:
        names: dict[bytes, str] = {}
        for path in filter(Path.is_file, texts):
            plain = re.sub(r"[^\w.+-]", "_", path.name)
            name = f"{len(names) + 1}-{plain}" if plain in names.values() else plain
            names.setdefault(path.read_bytes(), name)
        self.files |= {f"{LICENSES}{folder}/{name}": text for text, name in names.items()}
        where = f"See {LICENSES}{folder}/." if names else "Its text is not in this folder."
        self.paragraphs.append(f"For {what}: {terms}. {where}")
        if not names:
            message = f"the bundle has no licence text for {what}{hint}"
            self.findings.append(Finding("warning", "no-licence", what, message))


def _cuda_text(library: Path) -> list[Path]:
    """The nearest licence above it, or else that of the Debian package which installed it."""
    wheel = "cublas" if "cublas" in library.name else "cuda_runtime"
    for folder in library.parents[:_CUDA_DEPTH]:
        for pattern in _CUDA_TEXTS:
            found = sorted(folder.glob(pattern.format(wheel)))
            if own := [path for path in found if b"NVIDIA" in path.read_bytes()]:
                return own[:1]
    owned, owner = capture(["dpkg-query", "--search", library])
    listing = capture(["dpkg-query", "--listfiles", owner.partition(": ")[0]])[1] if owned else ""
    return [Path(line) for line in listing.splitlines() if line.endswith("/copyright")]
