"""The licences and notices that go with what a bundle holds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from gguf_graft import assets
from gguf_graft.bundle.validation import LAUNCHER, LICENSES, PROGRAMS, SOURCE, WINDOWS_LAUNCHER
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
_MINGW = f"winpthreads, MIT License; and {_GCC_TERMS}"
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
        for name, text in source_licences(runtime.source).items():
            self.files[f"{LICENSES}llama.cpp/{name}"] = text
        self.paragraphs.append(
            f"For llama-server and its own libraries in {PROGRAMS}: llama.cpp, MIT License, with "
            f"the code that it vendors. {SOURCE} names its revision. See {LICENSES}llama.cpp/."
        )
        if runtime.page_licences:
            terms = "llama.cpp's, MIT License, with the packages that it was made from"
            self._add("the chat page in the server", terms, "chat-page", [runtime.page_licences])
        if runtime.compiler_licences:
            self._add(
                f"MinGW's libraries in {PROGRAMS}", _MINGW, "mingw", [runtime.compiler_licences]
            )
        script = WINDOWS_LAUNCHER if runtime.system == "Windows" else LAUNCHER
        changes = f"the patches in {SOURCE}, and {script}" if runtime.series else script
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


def source_licences(tree: Path) -> dict[str, bytes]:
    """The texts of llama.cpp and of the code that it vendors, by a file name for each."""
    texts = {}
    for path in (path for pattern in _IN_SOURCE for path in tree.glob(pattern)):
        name = "-".join(path.relative_to(tree).parts[-2:]).removeprefix("licenses-")
        texts[name] = path.read_bytes()
    if not (tree / _IN_COMMENT).is_file():  # an engine wheel's folder, which has them ready
        return texts
    comment = (tree / _IN_COMMENT).read_bytes().partition(b"\n\n")[0]
    return texts | {"tinyBLAS-LICENSE": re.sub(rb"(?m)^// ?", b"", comment)}


def _licence(library: Path, name: str) -> tuple[str, str, list[Path]]:
    """Its terms, the folder for their texts, and those."""
    if _GCC.match(name):
        return _GCC_TERMS, "gcc", [p for glob in _GCC_TEXTS for p in sorted(_SYSTEM.glob(glob))]
    for backend in BACKENDS:
        if found := backend.licence(library):
            return found[0], backend.name, found[1]
    return "copied from the system that made the bundle", "", []
