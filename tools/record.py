"""A benchmark's figures and their targets, saved as a result that `graft report` reads."""

import operator
import os
import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf_graft.results.files import Figure, Result, make_result, save_result
from gguf_graft.results.subject import BuildRecord, Hardware, Subject

_RELATIONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq}


def figure(name: str, value: float, target: str | None = None) -> Figure:
    """`target` is a relation and a number, such as `>= 1.5`."""
    relation, _, bound = (target or "").partition(" ")
    met = bool(_RELATIONS[relation](value, float(bound))) if target else None
    shown = value if isinstance(value, int) else float(f"{value:.4g}")
    return Figure(name, shown, target=target, met=met)


@dataclass
class Report:
    figures: list[Figure] = field(default_factory=list)
    samples: dict[str, Any] = field(default_factory=dict)
    series: dict[str, Result] = field(default_factory=dict)
    load_at_start: float = field(default_factory=lambda: round(os.getloadavg()[0], 2))

    def add(self, name: str, value: float, target: str | None = None) -> None:
        self.show(figure(name, value, target))

    def show(self, found: Figure) -> None:
        self.figures.append(found)
        verdict = {None: "", True: "met", False: "MISSED"}[found.met]
        line = f"{found.name:72} {found.value:>10} {found.target or '':9} {verdict}"
        print(line, file=sys.stderr, flush=True)

    @property
    def missed(self) -> list[str]:
        return [found.name for found in self.figures if found.met is False]

    def save(self, path: Path, command: str, build: str, hardware: Hardware | None) -> None:
        """The file's name becomes the result's kind, which gives it a table of its own."""
        result = make_result(
            path.stem,
            Subject([], BuildRecord(build), hardware=hardware),
            figures=self.figures,
            data={"load_at_start": self.load_at_start, "samples": self.samples},
            passed=not self.missed if any(found.target for found in self.figures) else None,
            command=shlex.split(command),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        save_result(result, path, force=True)
        for label, curves in self.series.items():
            save_result(curves, path.with_stem(f"{path.stem}-{label}"), force=True)
