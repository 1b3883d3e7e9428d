"""Running a recipe: do the steps that are not yet done, and hold every file to its hash."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gguf_graft.engine import converters
from gguf_graft.errors import CheckFailed, InputError, OutputError
from gguf_graft.findings import Finding
from gguf_graft.format.plain import jsonable
from gguf_graft.host import cache
from gguf_graft.progress import SILENT, Observer, Progress, in_megabytes
from gguf_graft.recipe.catalog import load_recipe, recipe_path
from gguf_graft.recipe.schema import Convert, Fingerprint, Verify, sources_of
from gguf_graft.storage.locations import open_source
from gguf_graft.storage.source import Location, is_address
from gguf_graft.storage.staging import check_target, staged_size
from gguf_graft.storage.writer import check_space
from gguf_graft.surgery.strip import strip
from gguf_graft.workflows.steps import Journal, copy, perform, weights_sha256

_UNVERIFIED = ".unverified"


@dataclass(frozen=True)
class StepResult:
    """A `verify` step has no path; its size and hash are those of the stripped model."""

    name: str
    action: str
    path: Path | None
    size: int
    sha256: str
    expected: bool
    """The recipe gives this hash. If it gives none, nothing but the inputs was checked."""
    skipped: bool
    findings: Sequence[Finding] = ()
    equivalent: bool = False
    """The hash is not the recipe's, since a conversion gave the right weights other metadata."""
    weights_sha256: str | None = None
    """Of a conversion that was just done."""


@dataclass(frozen=True)
class RecipeReport:
    recipe: str
    model: Path
    steps: list[StepResult]


def run_recipe(
    recipe: str | Path,
    folder: str | os.PathLike[str] | None = None,
    *,
    inputs: Mapping[str, Location] | None = None,
    force: bool = False,
    observer: Observer = SILENT,
) -> RecipeReport:
    """Run a recipe in `folder`, by default one of its name. `inputs` says where else they are."""
    run = RecipeRun(recipe, folder, inputs=inputs, force=force, observer=observer)
    return RecipeReport(run.recipe.name, run.model, list(run.steps()))


class RecipeRun:
    """Making one finds out what is left to do, and refuses what cannot be done. It writes nothing.

    A step with an expected hash reads only the ranges that it needs of a remote input, since that
    hash vouches for them. For any other step the input is downloaded whole, and checked.
    """

    def __init__(
        self,
        recipe: str | Path,
        folder: str | os.PathLike[str] | None = None,
        *,
        inputs: Mapping[str, Location] | None = None,
        force: bool = False,
        observer: Observer = SILENT,
    ) -> None:
        self.recipe, self._observer = load_recipe(recipe), observer
        self.folder = Path(folder or self.recipe.name)
        steps = self.recipe.steps
        self._paths = {name: self.folder / s.output for name, s in steps.items() if s.output}
        if not self._paths:
            raise InputError(
                f"{recipe} has no steps that write a file", "Add a [steps.NAME] table."
            )
        self.model = list(self._paths.values())[-1]
        self._base = recipe_path(recipe).parent
        self._inputs = self._locate(inputs or {})
        self._journal = Journal.read(self.folder)
        self._keys = {name: wanted.sha256 for name, wanted in self.recipe.inputs.items()}
        for name, checkpoint in self.recipe.checkpoints.items():
            self._keys[name] = cache.key(jsonable(checkpoint))
        for name, step in steps.items():
            self._keys[name] = cache.key(jsonable(step), [self._keys[s] for s in sources_of(step)])
            if isinstance(step, Convert) and step.type:
                converters.parse_type(step.type)

        self.finished: dict[str, Fingerprint] = {}
        self.pending: list[str] = []
        self._survey()
        reads = [(source, name) for name in self.pending for source in sources_of(steps[name])]
        self._needed = [name for name in self._inputs if any(name == read for read, _ in reads)]
        self._downloads = {
            source: self.folder / f"input-{self._keys[source][:12]}" / self._file_name(source)
            for source, name in reads
            if source in self.recipe.inputs
            and is_address(self._inputs[source])
            and (not self.recipe.pin(name) or self.recipe.loose_origins(name))
        }
        self.space = self._check_outputs(force)

    @property
    def addresses(self) -> list[str]:
        """The remote inputs that the rest of the run reads."""
        return [str(self._inputs[name]) for name in self._needed if is_address(self._inputs[name])]

    def steps(self) -> Iterator[StepResult]:
        """Each step as it finishes. One that only led to files that are there is left out."""
        files: dict[str, Location] = {**self._paths}
        for name in self._needed:
            if name in self.recipe.checkpoints:
                converters.require_converter()
            else:
                self._check_input(name)
            files[name] = self._inputs[name]
        self.folder.mkdir(parents=True, exist_ok=True)
        for name, path in self._downloads.items():
            files[name] = self._download(name, path)
        for name, step in self.recipe.steps.items():
            if name in self.finished:
                yield self._result(name, self.finished[name], skipped=True)
            elif name not in self.pending:
                continue
            elif isinstance(step, Verify):
                trunk = self._known(step.trunk)
                assert trunk  # or else the survey had it made
                strip(files[step.model], against=trunk.sha256, progress=self._progress("Verifying"))
                yield self._result(name, trunk)
            elif isinstance(step, Convert):
                yield self._convert(name, step, files[step.source])
            else:
                path, pin = self._paths[name], self._pin(name)
                if pin and self._adopt(path, pin):
                    yield self._result(name, pin)
                    continue
                draft = _unverified(path)
                findings = perform(step, files, draft, self._progress(f"Writing {step.output}"))
                found = self._accept(draft, path, pin)
                yield self._result(name, found, findings=findings)

    def _pin(self, name: str) -> Fingerprint | None:
        """The recipe's, unless a conversion on the way to it has given other bytes here."""
        origins = self.recipe.loose_origins(name)
        pins = ((self.recipe.pin(origin), self._known(origin)) for origin in origins)
        return None if any(pin and pin != known for pin, known in pins) else self.recipe.pin(name)

    def _known(self, name: str) -> Fingerprint | None:
        """What the input or step called `name` is in this folder, as far as that is known."""
        recorded, pin = self._journal.done.get(self._keys[name]), self.recipe.pin(name)
        may_differ = self.recipe.loose_origins(name)
        return self.finished.get(name) or ((recorded or pin) if may_differ else (pin or recorded))

    def _convert(self, name: str, step: Convert, place: Location) -> StepResult:
        # huggingface_hub is slow to import
        from gguf_graft.workflows.convert import convert, convert_checkpoint
        from gguf_graft.workflows.converter_input import ConverterInput, name_of

        path, kind = self._paths[name], step.type and converters.parse_type(step.type)
        draft, observer = _unverified(path), self._observer
        if wanted := self.recipe.checkpoints.get(step.source):
            sizes = {file: known.size for file, known in wanted.files.items()}
            # The name goes into the file, so a copy in some other folder must not change it.
            own_name = name_of(self._written_place(wanted.location))
            checkpoint = replace(ConverterInput.open(place, observer, sizes), name=own_name)
            for file in sorted(sizes, key=sizes.__getitem__):
                self._check_file(step.source, checkpoint.fetch([file])[0], wanted.files[file])
            report = convert_checkpoint(checkpoint, draft, kind, force=True)
        else:
            report = convert(place, draft, type=kind, force=True, observer=observer)
        weights, findings = weights_sha256(draft), list(report.findings)
        if step.weights_sha256 not in (None, weights):
            raise CheckFailed(
                f"the weights of {path.name} have sha256 {weights}, "
                f"but the recipe expects {step.weights_sha256}",
                f"The converter or the recipe has changed. What was made is kept as {draft}.",
            )
        found = self._accept(draft, path, None if step.weights_sha256 else self._pin(name))
        if self.recipe.pin(name) not in (None, found):
            message = (
                f"{path.name} has the expected tensors and vocabulary, but other metadata, as "
                "other versions of the converter's libraries may write; later hashes differ too"
            )
            findings.append(Finding("warning", "other-metadata", path.name, message))
        return replace(self._result(name, found, findings=findings), weights_sha256=weights)

    def _written_place(self, location: str) -> Location:
        return location if is_address(location) else self._base / location

    def _locate(self, given: Mapping[str, Location]) -> dict[str, Location]:
        places = {
            name: self._written_place(wanted.location)
            for table in (self.recipe.inputs, self.recipe.checkpoints)
            for name, wanted in table.items()
        }
        donors = {
            getattr(step, role, None)
            for step in self.recipe.steps.values()
            for role in ("donor", "head")
        }
        for written, place in given.items():
            if (name := written.lower()) not in places:
                hint = f"It has {', '.join(places)}."
                raise InputError(f"the recipe has no input called {name!r}", hint)
            if name in donors and not str(place).partition("?")[0].endswith(self._file_name(name)):
                raise InputError(
                    f"{name} must be called {self._file_name(name)}: a graft records that name",
                    "Rename your copy, or make a link to it under that name.",
                )
            places[name] = place
        return places

    def _file_name(self, name: str) -> str:
        last = re.split(r"[/\\]", self.recipe.inputs[name].location.partition("?")[0])[-1]
        return last if last.strip(".") and ":" not in last else "input.gguf"

    def _survey(self) -> None:
        """From the last step back, so that a finished file spares the steps that led to it."""
        steps = self.recipe.steps
        spent = {source for step in steps.values() if step.output for source in sources_of(step)}
        wanted = set(steps) - spent
        for name in reversed(steps):
            path, step = self._paths.get(name), steps[name]
            recorded = None if self._pin(name) else self._journal.done.get(self._keys[name])
            options = filter(None, (self.recipe.pin(name), recorded))
            if known := next((one for one in options if not path or self._holds(path, one)), None):
                self.finished[name] = known
            elif name in wanted:
                self.pending.insert(0, name)
                wanted.update(sources_of(step))
            if isinstance(step, Verify) and not self._known(step.trunk):
                wanted.add(step.trunk)
        for name, step in steps.items():
            if isinstance(step, Verify) and step.model in self.pending and name in self.finished:
                del self.finished[name]
                self.pending.append(name)

    def _check_outputs(self, force: bool) -> int:
        """The disk space that the rest of the run needs."""
        local = [Path(place) for place in self._inputs.values() if not is_address(place)]
        sizes = {name: wanted.size for name, wanted in self.recipe.inputs.items()}
        sizes |= {name: wanted.size for name, wanted in self.recipe.checkpoints.items()}
        fetched = self._downloads.items()
        space = sum(_left(path, sizes[name]) for name, path in fetched if not path.exists())
        for name, path in self._paths.items():
            # Without an expected size, a guess: as large as all that it is made from.
            guess = sum(sizes[source] for source in sources_of(self.recipe.steps[name]))
            sizes[name] = pin.size if (pin := self.recipe.pin(name)) else guess
            if name in self.pending:
                space += _left(path, sizes[name])
                for target in (path, _unverified(path)) if self.folder.exists() else ():
                    check_target(target, [file for file in local if file.exists()], force=True)
                if os.path.lexists(path) and not force:
                    message = f"{path} already exists, and is not what the recipe makes"
                    raise OutputError(message, "Add --force to replace it, or use another folder.")
        check_space(self.folder, space)
        return space

    def _check_input(self, name: str) -> None:
        """A local file by its hash; a remote one by its size, and by the hash the Hub states."""
        wanted, place = self.recipe.inputs[name], self._inputs[name]
        hint = f"If you have that file, add --input {name}=PATH."
        try:
            source = open_source(place)
        except InputError as error:
            raise type(error)(error.message, f"{error.hint} {hint}") from None
        if source.size != wanted.size:
            message = f"has {source.size:,} bytes, but the recipe expects {wanted.size:,}"
            raise CheckFailed(f"{source.label} {message}", hint)
        found = source.stated_sha256 if is_address(place) else self._measure(Path(place)).sha256
        if found not in (None, wanted.sha256):
            message = f"has sha256 {found}, but the recipe expects {wanted.sha256}"
            raise CheckFailed(f"{source.label} {message}", hint)

    def _check_file(self, checkpoint: str, path: Path, wanted: Fingerprint) -> None:
        hint = f"If you have the right files in a folder, add --input {checkpoint}=FOLDER."
        if not path.is_file():
            raise InputError(f"there is no {path}, which the recipe needs", hint)
        if (found := self._measure(path)) != wanted:
            raise CheckFailed(f"{path} {_mismatch(found, wanted)}", hint)

    def _download(self, name: str, path: Path) -> Path:
        wanted = self.recipe.inputs[name]
        if path.parent.is_symlink():
            raise OutputError(f"{path.parent} is a link out of the folder", "Delete it.")
        if not (self._holds(path, wanted) or self._adopt(path, wanted)):
            path.parent.mkdir(exist_ok=True)
            copy(self._inputs[name], _unverified(path), self._progress(f"Fetching {path.name}"))
            self._accept(_unverified(path), path, wanted)
        return path

    def _adopt(self, path: Path, wanted: Fingerprint) -> bool:
        """Accept a draft that an earlier run finished, and was stopped while checking."""
        draft = _unverified(path)
        if right := not draft.is_symlink() and self._holds(draft, wanted):
            draft.replace(path)
        return right

    def _accept(self, draft: Path, path: Path, wanted: Fingerprint | None) -> Fingerprint:
        found = self._measure(draft)
        if wanted and (found.size, found.sha256) != (wanted.size, wanted.sha256):
            raise CheckFailed(
                f"{path.name} {_mismatch(found, wanted)}",
                f"An input or the recipe has changed. What was made is kept as {draft}.",
            )
        draft.replace(path)
        return found

    def _holds(self, path: Path, wanted: Fingerprint) -> bool:
        same_size = path.is_file() and path.stat().st_size == wanted.size
        return same_size and self._measure(path).sha256 == wanted.sha256

    def _measure(self, path: Path) -> Fingerprint:
        size = path.stat().st_size
        if size > 1 << 28:
            self._observer.progress(f"Hashing {path.name}")
        return Fingerprint(size, cache.sha256_of(path))

    def _progress(self, label: str) -> Progress:
        return in_megabytes(self._observer, label)

    def _result(
        self, name: str, found: Fingerprint, skipped: bool = False, findings: Sequence[Finding] = ()
    ) -> StepResult:
        if not skipped:
            self._journal.record(self.folder, self._keys[name], found)
        action, path = self.recipe.steps[name].action, self._paths.get(name)
        pin = self.recipe.pin(name)
        expected, equivalent = path is None or pin == found, pin not in (None, found)
        return StepResult(
            name, action, path, found.size, found.sha256, expected, skipped, findings, equivalent
        )


def _mismatch(found: Fingerprint, wanted: Fingerprint) -> str:
    return (
        f"has sha256 {found.sha256} and {found.size:,} bytes, "
        f"but the recipe expects {wanted.sha256} and {wanted.size:,}"
    )


def _left(path: Path, size: int) -> int:
    """How much of a file of this size earlier runs have not written."""
    draft = _unverified(path)
    finished = draft.is_file() and draft.stat().st_size == size
    return 0 if finished else max(0, size - staged_size(draft))


def _unverified(path: Path) -> Path:
    return path.with_name(path.name + _UNVERIFIED)
