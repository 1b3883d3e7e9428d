"""Configuring and compiling one work tree with cmake and ninja."""

import difflib
import json
import re
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf_graft.engine.backends import vulkan
from gguf_graft.errors import BuildError, InputError
from gguf_graft.host import cache
from gguf_graft.host.programs import (
    Command,
    capture,
    child,
    find_program,
    outside_git,
    telling_line,
)
from gguf_graft.progress import Observer

_STEP = re.compile(r"\[\d+/\d+\] (.*)")
_KILLED = re.compile(r"Killed|code=137|signal 9\b|out of memory|Cannot allocate memory")
_PUBLISHED = {"EXECUTABLE", "SHARED_LIBRARY", "MODULE_LIBRARY"}


def _weight(step: str) -> int:
    """Its usual time, in half seconds on a fast core. A count would mislead about the time left."""
    if "CUDA object" in step:
        return 48
    return 8 if " object " in step and ".comp." not in step else 1  # a shader, or a link


@dataclass(frozen=True)
class WorkTree:
    """`source` and `build` side by side, kept between runs so that ninja redoes the least."""

    folder: Path
    observer: Observer

    @property
    def source(self) -> Path:
        return self.folder / "source"

    @property
    def build(self) -> Path:
        return self.folder / "build"

    @property
    def log(self) -> Path:
        return self.folder / "build.log"

    def configure(self, flags: Sequence[str]) -> None:
        """Run before every compile: llama.cpp globs for sources, and a patch may add one."""
        query = self.build / ".cmake/api/v1/query/codemodel-v2"
        query.parent.mkdir(parents=True, exist_ok=True)
        query.touch()
        self.log.write_bytes(b"")
        self.observer.progress("Configuring")
        command: Command = [
            *(find_program("cmake"), "-S", self.source, "-B", self.build, "-G", "Ninja"),
            *(f"-DCMAKE_MAKE_PROGRAM={find_program('ninja')}", *flags),
        ]
        had_cache = (self.build / "CMakeCache.txt").exists()
        ok, output = self._run(command)
        if not ok and had_cache:  # it remembers failed searches, and where the folder used to be
            ok, output = self._run([*command, "--fresh"])
        if ok:
            return
        if re.search(r"No CMAKE_C(XX)?_COMPILER could be found|CMAKE_C(XX)?_COMPILER not", output):
            raise BuildError("no C++ compiler was found", "Install g++ or clang, or set CXX.")
        if re.search(r'Could NOT find Vulkan|provided by\s+"SPIRV-Headers"', output):
            raise BuildError("Vulkan's headers or its loader were not found", vulkan.INSTALL)
        error = re.search(r"CMake Error.*(?:\n  .*)*", output)
        cause = " ".join(error[0].split())[:300] if error else telling_line(output)
        raise BuildError(f"cmake failed: {cause}", f"The whole log is in {self.log}.")

    def has_target(self, name: str) -> bool:
        return name in self._targets()

    def outputs(self, targets: Iterable[str]) -> list[Path]:
        """The programs and shared libraries that `targets` make or need, and no stale others."""
        known = self._targets()
        by_id = {target["id"]: target for target in known.values()}
        pending = []
        for name in targets:
            if name not in known:
                close = difflib.get_close_matches(name, known)
                raise InputError(
                    f"the source has no cmake target named {name!r}",
                    f"Did you mean {' or '.join(close)}?" if close else f"See {self.source}.",
                )
            pending.append(known[name])
        needed: dict[str, Any] = {}
        while pending:
            target = pending.pop()
            if target["id"] not in needed:
                needed[target["id"]] = target
                links = (link["id"] for link in target.get("dependencies", []))
                pending += [by_id[link] for link in links if link in by_id]
        return [
            self.build / target["artifacts"][0]["path"]
            for target in needed.values()
            if target["type"] in _PUBLISHED
        ]

    def compile(self, targets: Iterable[str], jobs: int) -> None:
        self.observer.progress("Compiling")
        ninja: Command = [find_program("ninja"), "-C", self.build, f"-j{jobs}", *targets]
        done, total = 0, self._work_left(ninja)

        def advance(step: str) -> None:
            nonlocal done
            done += _weight(step)
            self.observer.progress("Compiling (%)", 100 * done // max(done, total), 100)

        ok, output = self._run(ninja, advance)
        if ok:
            return
        if _KILLED.search(output):
            fewer = f"with --jobs {jobs // 2}" if jobs > 1 else "with more memory free"
            raise BuildError(
                "the compiler was killed, most likely for lack of memory",
                f"Run this again {fewer}; it resumes where it stopped.",
            )
        cause = telling_line(output, "No space left", "undefined reference", "error", "FAILED")
        raise BuildError(
            f"compiling failed: {cause.replace(f'{self.source}/', '')}",
            f"The whole log is in {self.log}. A rerun resumes where this one stopped.",
        )

    def _targets(self) -> dict[str, Any]:
        replies = self.build / ".cmake/api/v1/reply"

        def read(name: str) -> Any:
            return json.loads((replies / name).read_bytes())

        index = read(max(replies.glob("index-*.json")).name)
        model = read(index["reply"]["codemodel-v2"]["jsonFile"])["configurations"][0]
        return {target["name"]: read(target["jsonFile"]) for target in model["targets"]}

    def _work_left(self, ninja: Command) -> int:
        # Under the file's own name, a dry run would stop at the step that may write it anew.
        (self.build / "dry.ninja").write_text("include build.ninja\n")
        _, output = capture([*ninja, "-n", "-f", "dry.ninja"])
        return sum(map(_weight, output.splitlines()[1:]))  # the first names the folder

    def _run(
        self, command: Command, on_step: Callable[[str], None] = lambda _: None
    ) -> tuple[bool, str]:
        """Log everything, pass on ninja's steps, and return the other lines."""
        # With paths relative to the cache folder, ccache shares objects between work trees.
        env = outside_git(self.source) | {
            "CCACHE_BASEDIR": str(cache.home()),
            "CCACHE_NOHASHDIR": "1",
            "NINJA_STATUS": "[%f/%t] ",
        }
        messages = []
        with (
            self.log.open("ab", buffering=0) as log,
            child(command, env=env, stdout=subprocess.PIPE) as process,
        ):
            for raw in process.stdout or ():
                log.write(raw)
                line = raw.decode(errors="replace")
                if step := _STEP.match(line):
                    on_step(step[1])
                elif " -o " not in line:  # the echo of a failed command
                    messages.append(line)
            return process.wait() == 0, "".join(messages)
