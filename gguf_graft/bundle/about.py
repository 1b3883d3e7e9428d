"""What a model's own keys say of it, as Markdown. None of their text becomes markup."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from gguf import Keys

from gguf_graft.auditing.parameters import Count, gguf_inventory
from gguf_graft.results.markdown import code, escaped, fenced, table
from gguf_graft.results.series import stem_of
from gguf_graft.storage import Model
from gguf_graft.surgery import provenance
from gguf_graft.surgery.inspect import inspect
from gguf_graft.surgery.rendering import QUESTION, render

REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")

_HUB = "https://huggingface.co/"
_LONGEST_PROMPT = 2000


def name_of(model: Model) -> str:
    return (model.metadata.string("general.name") or "").strip() or stem_of(model.sources[0].name)


def hub_link(repository: str) -> str:
    return f"[{escaped(repository)}]({_HUB}{repository})"


def languages(model: Model) -> list[str]:
    """Those that the Hub knows by their form."""
    stated = model.metadata.strings("general.languages")
    return [language for language in stated if re.fullmatch("[a-z]{2,3}", language)]


def parameters(model: Model, *, of_head: bool = False) -> str:
    items = [item for item in gguf_inventory(model).items if (item.part == "head") == of_head]
    count = Count.of("", items).parameters
    if count < 1e6:
        return f"{count:,}"
    return f"{count / 1e6:.3g} million" if count < 999.5e6 else f"{count / 1e9:,.1f} billion"


def has_donor(model: Model) -> bool:
    """Whether its head was taken from another model, and so has that one's licence."""
    return provenance.DONOR_NAME in model.metadata and provenance.TRAINING not in model.metadata


def model_section(models: Sequence[Model], base_models: Sequence[str]) -> Iterator[str]:
    model = models[0]
    keys = model.metadata
    context = keys.integer(model.key("context_length"))
    facts = {
        "Parameters": parameters(model),
        "Context": f"{context:,} tokens" if context else "",
        "Architecture": f"{escaped(model.architecture)}, {model.head.trunk_blocks} blocks",
        "Languages": ", ".join(languages(model)),
        "Made from": ", ".join(map(hub_link, base_models)),
        "Based on": ", ".join(_ancestors(model, base_models)),
    }
    known = {heading: fact for heading, fact in facts.items() if fact}
    yield from ("## The model", table(list(known), [list(known.values())]))
    yield from ("### Prompt format", *_prompt(model))
    if model.head.state == "present":
        yield "### The draft head"
        yield (
            f"It has {parameters(model, of_head=True)} parameters more. It guesses the next few "
            "tokens, and the model checks them all in one step, which is called drafting."
        )
        yield from dict.fromkeys(map(_head, models))


def _ancestors(model: Model, named: Sequence[str]) -> Iterator[str]:
    for index in range(min(model.metadata.integer("general.base_model.count") or 0, 16)):
        name, url = (
            model.metadata.string(f"general.base_model.{index}.{key}") or ""
            for key in ("name", "repo_url")
        )
        repository = url.removeprefix(_HUB)
        if not (url.startswith(_HUB) and REPOSITORY.fullmatch(repository)):
            yield from [escaped(name)] * bool(name)
        elif repository not in named:
            yield hub_link(repository)


def _prompt(model: Model) -> Iterator[str]:
    keys = model.metadata
    template, tokens = keys.string(Keys.Tokenizer.CHAT_TEMPLATE), keys.strings(Keys.Tokenizer.LIST)
    if not template:
        yield "The file has no chat template, so llama.cpp uses ChatML."
        return
    ids = (keys.integer(key) for key in (Keys.Tokenizer.BOS_ID, Keys.Tokenizer.EOS_ID))
    outcome, text = render(
        template, *("" if n is None else "".join(tokens[n : n + 1]) for n in ids)
    )
    yield "The chat template is in the file, and a server applies it for you."
    if outcome == "rendered" and QUESTION in text and len(text) <= _LONGEST_PROMPT:
        yield fenced(text.replace(QUESTION, "{prompt}").rstrip("\n"))


def _head(model: Model) -> str:
    if has_donor(model):
        donor = escaped(model.metadata.string(provenance.DONOR_NAME))
        return f"It was taken from {donor}, and grafted onto this model."
    if provenance.TRAINING not in model.metadata:
        return "It came with the model."
    with suppress(LookupError, TypeError, ValueError):
        return _training(inspect(model.label).training or {})
    return "It was trained with `graft train`."


def _training(record: Mapping[str, object]) -> str:
    start = f", starting from the head of {escaped(record['from'])}" * bool(record["from"])
    return (
        f"It was trained on {record['tokens']:,d} tokens of the replies of "
        f"{escaped(record['model'])}{start}, in {record['seconds']:,.0f} seconds on "
        f"{escaped(record['hardware'])}. The command was {code(record['command'])}."
    )
