"""The licences and notices that go with what a bundle holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from gguf_graft import assets
from gguf_graft.bundle.validation import LICENSES, PROGRAMS, SOURCE
from gguf_graft.engine.backends import BACKENDS
from gguf_graft.engine.portable import Runtime
from gguf_graft.findings import Finding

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

    def add_head(self, identifier: str | None) -> None:
        """For a head whose licence may not be the model's."""
        self.paragraphs.append(f"For the draft head: {identifier or 'its licence is not stated'}.")
        if not identifier:
            message = "the head is another model's, whose licence is not stated (--head-license-id)"
            self.findings.append(Finding("warning", "no-head-licence", "the head", message))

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

        groups: dict[tuple[str, str], dict[str, list[Path]]] = {}
        for name in runtime.borrowed:
            terms, folder, texts = _licence(runtime.files[name], name)
            groups.setdefault((terms, folder), {})[name] = texts
        for (terms, folder), group in groups.items():
            self._add(", ".join(group), terms, folder, list(chain(*group.values())))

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


def _licence(library: Path, name: str) -> tuple[str, str, list[Path]]:
    """Its terms, the folder for their texts, and those."""
    if _GCC.match(name):
        return _GCC_TERMS, "gcc", [p for glob in _GCC_TEXTS for p in sorted(_SYSTEM.glob(glob))]
    for backend in BACKENDS:
        if found := backend.licence(library):
            return found[0], backend.name, found[1]
    return "copied from the system that made the bundle", "", []
