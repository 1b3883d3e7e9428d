"""llama.cpp's own converter and quantiser: the types they write, running them, and their faults."""

import io
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gguf_graft.engine.builds import Build
from gguf_graft.errors import GraftError, InputError, OutputError
from gguf_graft.extras import require_extra
from gguf_graft.findings import Finding
from gguf_graft.format.types import BY_NAME
from gguf_graft.host.programs import KILLED, Command, child, telling_line
from gguf_graft.progress import Observer

_SIGXFSZ = 25  # Windows has no name for it

QUANTIZER = "llama-quantize"
CONVERTER_TYPES = ("F32", "F16", "BF16", "Q8_0", "TQ1_0", "TQ2_0")
"""The converter writes these itself."""
TERNARY_TYPES = ("Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "TQ1_0", "TQ2_0")
TYPES = (
    "F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S",
    "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4_MOE", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S",
    "Q2_K", *TERNARY_TYPES,
)  # fmt: skip
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
NEED_IMATRIX = (
    "IQ3_XS", "IQ3_XXS", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S",
)  # fmt: skip

_MAIN_TYPE = {"IQ3_M": "IQ3_S", "MXFP4_MOE": "MXFP4"}
_OWN_CODE = "It comes with code of its own, which graft never runs."
_FIND_GGUF = "Look for a GGUF of it on the Hub."


def parse_type(written: str) -> str:
    name = written.strip().upper()
    if (name := ALIASES.get(name, name)) in TYPES:
        return name
    cause = (
        f"{name} needs an importance matrix, which graft does not make"
        if name in NEED_IMATRIX
        else f"there is no type {written!r}"
    )
    raise InputError(cause, f"The types are {', '.join(TYPES)}.")


def size_as(kind: str, parameters: int) -> int:
    """Roughly: a file of one type keeps some tensors in wider ones."""
    main = BY_NAME.get(_MAIN_TYPE.get(kind, kind)) or BY_NAME[kind.rpartition("_")[0]]
    return int(main.size_of(parameters) * (1 if kind in CONVERTER_TYPES[:4] else 1.15))


def require_converter() -> None:
    modules = ("torch", "transformers", "sentencepiece", "google.protobuf")
    require_extra("train", "converting a checkpoint", *modules)


def check_architectures(tree: Path, names: Sequence[str], label: str) -> None:
    """Refuse, without the wait for PyTorch or the weights, what the converter never mentions."""
    scripts = (path.read_text("utf-8") for path in (tree / "conversion").glob("*.py"))
    if names and not any(f'"{name}"' in text for text in scripts for name in names):
        raise _unsupported(label, names[0])


def run_converter(
    tree: Path,
    folder: Path,
    output: Path,
    kind: str | None,
    *,
    label: str,
    has_code: bool,
    observer: Observer,
) -> list[Finding]:
    """Without `kind`, the weights keep their width. `folder` is all that the converter can read."""
    script: Command = [sys.executable, "-B", tree / "convert_hf_to_gguf.py"]
    options = ["--outtype", (kind or "auto").lower(), "--outfile", str(output)]
    # An empty cache and no network, so that nothing a checkpoint names elsewhere can be loaded.
    nowhere = str(folder.with_name(f".{folder.name}.cache"))
    env = dict(os.environ, HF_HUB_OFFLINE="1", PYTHONUTF8="1")
    env |= dict.fromkeys(("HF_HUB_CACHE", "HF_MODULES_CACHE"), nowhere)
    env.pop("NO_LOCAL_GGUF", None)
    observer.progress("Starting the converter")
    counter = r"Writing: +(?P<done>\d+)%"
    code, log = _run([*script, folder, *options], env, "Converting (%)", counter, observer)
    if code:
        raise _machine_fault(code, log, "the converter") or _converter_fault(
            log.replace(str(folder), label), label, has_code
        )
    return _fallbacks(log.count("falling back to F16"), kind)


def find_quantizer(build: Build) -> Path:
    program = build.program(QUANTIZER)
    if not program.is_file():
        raise InputError(f"{build.bin_dir} has no {QUANTIZER}", "`graft build-fork` makes one.")
    return program


def run_quantizer(
    build: Build, model: Path, output: Path, kind: str, *, label: str, observer: Observer
) -> list[Finding]:
    command: Command = [find_quantizer(build), "--allow-requantize", model.absolute(), output, kind]
    counter = r"\[ *(?P<done>\d+)/ *(?P<total>\d+)\]"
    code, log = _run(command, build.environment(), "Quantising (tensors)", counter, observer)
    if not code:
        counted = re.search(r"(\d+) of \d+ tensor\(s\) required fallback", log)
        return _fallbacks(int(counted[1]) if counted else 0, kind)
    if fault := _machine_fault(code, log, "llama-quantize"):
        raise fault
    if "invalid ftype" in log:
        hint = "Leave out --server, to use graft's own build."
        raise InputError(f"the llama-quantize in {build.bin_dir} does not know {kind}", hint)
    cause = telling_line(log, "failed to quantize: ", "GGML_ASSERT", "error")
    cause = cause.rpartition("failed to quantize: ")[2]
    hint = "`graft audit` looks for faults in the model. If it finds none, try another type."
    raise InputError(f"cannot quantise {label} to {kind}: {cause}", hint)


def _run(
    command: Command, env: Mapping[str, str], label: str, counter: str, observer: Observer
) -> tuple[int, str]:
    """The exit code and the log. `counter` matches the lines that tell how far the program is."""
    lines = []
    with child(command, env=env, stdout=subprocess.PIPE) as process:
        assert process.stdout
        for line in io.TextIOWrapper(process.stdout, "utf-8", "replace"):
            lines.append(line)
            if found := re.match(counter, line):
                observer.progress(
                    label, int(found["done"]), int(found.groupdict().get("total", 100))
                )
        return process.wait(), "".join(lines)


def _fallbacks(count: int, kind: str | None) -> list[Finding]:
    message = f"{count} tensor(s) have rows that {kind} cannot divide, and took a wider type"
    return [Finding("note", "fallback-type", str(kind), message)] if count else []


def _unsupported(label: str, architecture: str) -> InputError:
    message = f"{label}: llama.cpp's converter does not support the architecture {architecture}"
    return InputError(message, "A newer graft may. An adapter must be merged into its model first.")


def _machine_fault(code: int, log: str, program: str) -> GraftError | None:
    full = r"No space left|quota exceeded|File too large|requested and \d+ written|iostream error"
    if re.search(full, log) or code == -_SIGXFSZ:
        return OutputError(f"{program} ran out of disk space", "Free some, or write elsewhere.")
    if code == KILLED or re.search(r"MemoryError|bad_alloc|can't allocate memory", log):
        message = f"{program} was killed, or ran out of memory"
        return InputError(message, "Close other programs, or use a machine with more memory.")
    return None


def _converter_fault(log: str, label: str, has_code: bool) -> GraftError:
    if found := re.search(r"Model (\S+) is not supported", log):
        return _unsupported(label, found[1])
    raised = re.findall(r"(?m)^[\w.]*(?:Error|Exception)\b.*", log)
    cause = raised[-1][:300] if raised else telling_line(log)
    if found := re.search(r"No module named '(\w+)", cause):
        message = f"converting {label} needs {found[1]}, which is not installed"
        return InputError(message, f"Install the package that provides it for {sys.executable}.")
    if "pre-tokenizer was not recognized" in cause:
        message = f"{label}: llama.cpp's converter does not know this tokenizer"
        return InputError(message, f"A newer graft may. {_FIND_GGUF}")
    hint = "Check that its config and tokenizer are whole, and belong to these weights."
    return InputError(
        f"the converter failed on {label}: {cause}",
        f"{_OWN_CODE} {_FIND_GGUF}" if has_code else hint,
    )
