"""An output that another program writes, with room beside it for files on the way there."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from gguf_graft.storage.staging import StagedFile, check_target
from gguf_graft.storage.writer import Target


class Scratch(StagedFile):
    """Have the program write `draft`, then `publish`. All else in `folder` goes at the end."""

    def __init__(self, target: Target) -> None:
        super().__init__(target.path, None)
        self._rules = target
        self.draft: Path = self._data.absolute()
        self.folder = self.draft.with_name("scratch")

    def __enter__(self) -> Scratch:
        super().__enter__()
        shutil.rmtree(self.folder, ignore_errors=True)  # what a killed run left
        self.draft.unlink(missing_ok=True)
        self.folder.mkdir()
        return self

    def publish(self) -> None:
        with self.draft.open("r+b") as file:
            os.fsync(file.fileno())
        check_target(self.target, self._rules.inputs, self._rules.force)
        super().publish()
