"""Turning the log of a dead server or library into a cause and a next step."""

import re
import signal

from gguf_graft.errors import ServerError
from gguf_graft.host.programs import KILLED, telling_line

_OUR_BUILD = "`graft build-fork` makes a build that can; leave out --stock and --server to use it."
_OR_STRIP = f"{_OUR_BUILD} Or take the head off with `graft strip`."
_SMALLER = "Try less context, --cache-type q4_0 or a shorter --draft; `graft fit` shows what fits."

# The first pattern that the log matches wins. {0} is the pattern's first group.
_KNOWN = (
    (
        r"invalid ggml type (42|142|143)\b",
        "this build cannot run the file: it does not know tensor type {0}",
        _OUR_BUILD,
    ),
    (
        r"invalid ggml type (\d+)",
        "this build cannot run the file: it does not know tensor type {0}",
        "Build the fork that the file was made for: `graft build-fork --stock --source GIT_URL`.",
    ),
    (
        r"table '(.*?)' is read without the inverse transform",
        "this build cannot run the file: it reads the rotated table {0} as if it were plain",
        _OUR_BUILD,
    ),
    (
        r"'blk\.\d+\.nextn\.shared_head_head\.weight' (?:has wrong shape|is not on a verified)",
        "this build cannot run the file: it does not take the head's own output matrix, "
        "as happens with a draft vocabulary",
        _OR_STRIP,
    ),
    (
        r"wrong number of tensors; expected (\d+), got (\d+)",
        "this build cannot run the file: it knows only {1} of its {0} tensors",
        f"If `graft inspect` says that the file needs graft's fork: {_OR_STRIP}",
    ),
    (
        r"missing tensor '(blk\.\d+\.ssm_conv1d\.weight)'"
        r"|(?:invalid argument:|unknown speculative type:?) (--spec-type|draft-mtp)",
        "this build predates MTP, so it cannot run a model with a head",
        _OUR_BUILD,
    ),
    (
        r"error while loading shared libraries: (\S+):|(\S+): cannot open shared object",
        "this build needs {0}, which was not found",
        "Add its folder to LD_LIBRARY_PATH, or run `graft build-fork` on this machine.",
    ),
    (
        r"no kernel image is available|unsupported toolchain|driver version is insufficient",
        "this build does not suit the card or its driver",
        "Run `graft build-fork` on this machine.",
    ),
    (
        r"Failed to connect to (\S+)",
        "no worker answers at {0}",
        "Start `graft worker` there, with a --host that this machine can reach.",
    ),
    (
        r"Remote RPC server crashed|RPC server version mismatch",
        "a worker went away, or cannot run this model",
        "See that worker's log. All machines need builds of the same graft.",
    ),
    (
        r"error: unknown device: (.*)",
        "there is no device {0}",
        "Leave out --device, or give one of those in the log.",
    ),
    (
        r"RPC not supported in this build",
        "this build cannot use workers",
        _OUR_BUILD,
    ),
    (
        r"unknown model architecture: '(.*?)'",
        "this build cannot run the file: it does not know the architecture {0}",
        "Build a newer llama.cpp: `graft build-fork --stock --source GIT_URL`.",
    ),
    (
        r"(mismatch between text model .*)|(failed to load multimodal model)",
        "the projector does not suit this model: {0}",
        "Give --mmproj the file that is published beside the model.",
    ),
    (
        r"out of memory|failed to allocate|unable to allocate|std::bad_alloc",
        "the model and its context do not fit in memory",
        _SMALLER,
    ),
    (
        r"couldn't bind",
        "the server could not listen on its address",
        "Choose another --port or --host.",
    ),
    (
        r"(invalid argument: .*|error while handling argument .*)",
        "llama-server refused its arguments: {0}",
        "See `llama-server --help`; `graft serve --dry-run` shows the arguments.",
    ),
    (
        r"(cache type \w+ with block size \d+ does not divide \S+)",
        "this model cannot use the cache type: {0}",
        "Use --cache-type f16.",
    ),
)


def diagnose(program: str, log: str, code: int, where: str = "") -> ServerError:
    """Why `program` ended with `code`. `where` is the sentence that points to the whole log."""
    for pattern, cause, hint in _KNOWN:
        if match := re.search(pattern, log):
            cause = cause.format(*filter(None, match.groups()))
            return ServerError(cause, f"{hint} {where}".strip())
    if code == -signal.SIGILL:
        cause, hint = "was built for another processor", "Run `graft build-fork` on this machine."
    elif code == KILLED:
        cause, hint = "was killed, perhaps for lack of memory", _SMALLER
    else:
        line = telling_line(log, "GGML_ASSERT", "error loading model", "CUDA error", " E ", "Error")
        ending = f"signal {-code}" if code < 0 else f"exit code {code}"
        cause, hint = f"stopped with {ending}: {re.sub(r'^[0-9.]+ [A-Z] ', '', line)}", ""
    return ServerError(f"{program} {cause}", f"{hint} {where}".strip())
