"""The user's own arguments for llama-server, the words after `--`, parsed once."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf_graft.errors import InputError

# The other spellings of each option that graft reads.
_SPELLINGS = {
    "--alias": "-a",
    "--backend-sampling": "-bs",
    "--batch-size": "-b",
    "--cache-ram": "-cram",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--cpu-moe": "-cmoe",
    "--ctx-checkpoints": "-ctxcp",
    "--ctx-size": "-c",
    "--device": "-dev",
    "--fit": "-fit",
    "--fit-target": "-fitt",
    "--flash-attn": "-fa",
    "--gpu-layers": "-ngl --n-gpu-layers",
    "--hf-token": "-hft",
    "--kv-unified": "-kvu",
    "--mmproj": "-mm",
    "--model": "-m",
    "--n-cpu-moe": "-ncmoe",
    "--no-kv-offload": "-nkvo",
    "--no-kv-unified": "-no-kvu",
    "--override-tensor": "-ot",
    "--parallel": "-np",
    "--spec-draft-hf": "-hfd -hfrd --hf-repo-draft",
    "--spec-draft-model": "-md --model-draft",
    "--spec-draft-type-k": "-ctkd --cache-type-k-draft",
    "--spec-draft-type-v": "-ctvd --cache-type-v-draft",
    "--split-mode": "-sm",
    "--tensor-split": "-ts",
    "--threads": "-t",
    "--ubatch-size": "-ub",
}
_NAMES = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
SECRETS = {"--api-key": "LLAMA_API_KEY", "--hf-token": "HF_TOKEN"}
_ON = ("on", "enabled", "true", "1")
_OFF = ("off", "disabled", "false", "0")
_STRETCHING = ("--rope-scaling", "--rope-scale", "--rope-freq-scale", "--yarn-orig-ctx")
_OPTION = re.compile(r"--?[A-Za-z][\w-]*(=.*)?", re.DOTALL)  # a negative number is a value


def option_name(word: str) -> str:
    """One spelling for each option. llama-server takes `--ctx_size` for `--ctx-size`."""
    name = word.replace("_", "-") if word.startswith("--") else word
    return _NAMES.get(name, name)


@dataclass(frozen=True)
class Option:
    name: str
    words: tuple[str, ...]
    """As they were typed: the option, then its values."""


@dataclass(frozen=True)
class Arguments:
    """Of two that say the same thing, the later wins. None means that nothing was said."""

    options: tuple[Option, ...] = ()

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Arguments":
        groups: list[list[str]] = []
        for word in words:
            if _OPTION.fullmatch(word):
                groups.append([word])
            elif groups:
                groups[-1].append(word)
            else:
                hint = "Give one model. Options for llama-server go after `--`."
                raise InputError(f"unexpected argument {word!r}", hint)
        return cls(tuple(Option(option_name(group[0]), tuple(group)) for group in groups))

    def refuse_secrets(self) -> None:
        for typed in (each.words[0].partition("=")[0] for each in self.options):
            if variable := SECRETS.get(option_name(typed)):
                raise InputError(
                    f"{typed} would show the secret to everyone who can list processes",
                    f"Put it in the environment variable {variable}.",
                )

    def without(self, is_dropped: Callable[[str], bool]) -> tuple[str, ...]:
        """The words that are left when options are dropped, by name, with their values."""
        return tuple(w for each in self.options if not is_dropped(each.name) for w in each.words)

    def has(self, *names: str) -> bool:
        return any(each.name in names for each in self.options)

    def value(self, name: str, variable: str = "") -> str | None:
        """Failing the arguments, llama-server reads some options from a `variable`."""
        given = [each.words[1] for each in self.options if each.name == name and each.words[1:]]
        return given[-1] if given else os.environ.get(variable) or None

    def count(self, name: str, variable: str = "") -> int | None:
        text = self.value(name, variable) or ""
        return int(text) if text.isdecimal() else None

    def switch(self, name: str) -> bool | None:
        """For an option without a value, which has an opposite and a variable."""
        given = [each.name for each in self.options if each.name in (name, f"--no-{name[2:]}")]
        variable = os.environ.get(f"LLAMA_ARG_{name[2:].upper().replace('-', '_')}")
        return given[-1] == name if given else variable in _ON if variable else None

    @property
    def flash_attention(self) -> bool | None:
        """graft turns it on. None if it is left to the server."""
        value = self.value("--flash-attn") or "on"
        return value in _ON if value in _ON + _OFF else None

    @property
    def reuses_chunks(self) -> bool:
        return bool(self.count("--cache-reuse", "LLAMA_ARG_CACHE_REUSE"))

    @property
    def drafts(self) -> bool:
        return self.has("--spec-type", "--spec-draft-model", "--spec-draft-hf", "--spec-auto")

    @property
    def simulates(self) -> bool:
        """Whether the server is told to accept drafts at random."""
        return any(each.name.startswith("--spec-synth") for each in self.options)

    @property
    def stretches(self) -> bool:
        """Whether the model is told to reach beyond the length that it was trained to."""
        overrides = (each.words for each in self.options if each.name == "--override-kv")
        return self.has(*_STRETCHING) or any("context_length" in " ".join(o) for o in overrides)


def config_files() -> list[Path]:
    """Those that llama-server takes further options from, before its variables and arguments."""
    folders = ["/etc", os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"]
    if sys.platform == "win32":
        folders = [os.environ.get(name, "") for name in ("PROGRAMDATA", "APPDATA")]
    files = (Path(folder, "llama.cpp", "config.ini") for folder in folders if folder)
    return [file for file in files if os.access(file, os.R_OK)]
