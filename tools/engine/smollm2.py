"""SmolLM2 with the head that graft trained: real weights, and prompts that the head never saw."""

import glob
import heapq
import inspect
import os
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

from gguf_graft import strip
from gguf_graft.measure.drafting import Drafts
from gguf_graft.measure.identity.comparison import check_identity
from gguf_graft.measure.prompts import questions
from gguf_graft.measure.samples import GREEDY, Sample, ask
from gguf_graft.measure.transcripts import padded_prompt
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import ServeSettings, serve_settings
from gguf_graft.serving.tunings import untuned
from gguf_graft.storage import open_model
from gguf_graft.storage.layout import Layout
from gguf_graft.storage.writer import write
from gguf_graft.surgery.head import DRAFT_VOCABULARY, SHARED_HEAD
from gguf_graft.workflows.recipe import RecipeRun
from tools.engine.lab import Lab
from tools.record import Report

RECIPE = "smollm2"
PROMPTS, REPLY = 100, 192
SPEED_TARGETS = {True: ">= 1.6", False: ">= 1.3"}  # with a card, and without

# The engine keeps 32,768 of Bonsai's 248,320 tokens. This is that share of SmolLM2's 49,152.
SHORT_VOCABULARY = 6486

CODE = [
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript class for a queue with a size limit.",
    "Write a C function that reverses a linked list.",
    "Write an SQL query for the three best-selling products of each month.",
    "Write a shell script that renames every .jpeg file in a folder to .jpg.",
    "Write a Rust function that counts the words in a string.",
]
OTHER_KINDS = {
    "everyday English": [
        "Write a short story about a lighthouse keeper who finds a map.",
        "My landlord has not returned my deposit. Draft a polite letter that asks for it.",
        "Plan three days in Lisbon for a family with two small children.",
        "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive?",
        "What should I cook with lentils, two carrots and a tin of tomatoes?",
        "Give me five questions to ask at the end of a job interview.",
    ],
    "other languages": [
        "Explique pourquoi le ciel est bleu.",
        "Wie funktioniert eine Wärmepumpe?",
        "Escribe un cuento corto sobre un faro.",
        "Spiega come si prepara il risotto.",
        "Объясни, что такое двоичный поиск.",
        "请解释什么是哈希表。",
    ],
}


def graft(lab: Lab) -> Path:
    """What the recipe makes."""
    run = RecipeRun(RECIPE, lab.folder / RECIPE)
    if not run.model.exists():
        list(run.steps())
    return run.model


def _settings(model: Path, draft: int | None = None) -> ServeSettings:
    return serve_settings(model, recipe=RECIPE, draft=draft)


def _tokens_a_round(drafts: Sequence[Drafts], length: int = 3) -> float:
    return Drafts.total(drafts).tokens_a_round(len(drafts), length)


def rounds(lab: Lab, report: Report) -> None:
    with start_server(_settings(graft(lab), 3), lab.fork) as server:
        for name, prompts in {"built-in prompts": questions()[:PROMPTS], **OTHER_KINDS}.items():
            replies = [ask(server.client, prompt, REPLY) for prompt in prompts]
            found = _tokens_a_round([reply.drafts for reply in replies])
            target = None if name in OTHER_KINDS else ">= 2.2"
            report.add(f"{len(prompts)} {name}: tokens a round, 3 drafts, greedy", found, target)
            report.samples[name] = [round(_tokens_a_round([reply.drafts]), 2) for reply in replies]
            report.samples[f"{name}, first reply"] = [prompts[0], replies[0].text]
        deep = [_after(server.client, question, 2048) for question in questions()[:4]]
        report.add("4 built-in prompts after 2,048 tokens: tokens a round", _tokens_a_round(deep))


def vocabulary(lab: Lab, report: Report) -> None:
    """What the engine's short vocabulary costs a head that has none of its own."""
    model = _without_vocabulary(lab)
    kinds = {"code": CODE, **OTHER_KINDS}
    accepted: dict[int, dict[str, float]] = {}
    for rows in (0, SHORT_VOCABULARY):
        with (
            patch.dict(os.environ, LLAMA_MTP_VOCAB=str(rows)),
            start_server(_settings(model, 3), lab.fork) as server,
        ):
            accepted[rows] = {}
            for name, prompts in kinds.items():
                drafts = [ask(server.client, prompt, REPLY // 2).drafts for prompt in prompts]
                accepted[rows][name] = _tokens_a_round(drafts)
    for name in kinds:
        whole, short = accepted[0][name], accepted[SHORT_VOCABULARY][name]
        report.add(f"{name}, whole vocabulary: tokens a round", whole)
        report.add(f"{name}, short vocabulary: loss, %", 100 * (1 - short / whole))


def _without_vocabulary(lab: Lab) -> Path:
    whole, path = open_model(graft(lab)), lab.folder / "smollm2-whole-vocabulary.gguf"
    layout = Layout(whole.version, whole.order, whole.alignment)
    for name, tensor in whole.tensors.items():
        if DRAFT_VOCABULARY not in name and SHARED_HEAD + "." not in name:
            layout.add(tensor)
    write({path: layout.plan(whole.metadata, None)}, inputs=[], force=True)
    return path


def _after(client: Client, question: str, length: int) -> Drafts:
    prompt, _ = padded_prompt(client, question, length, 0)
    request = {"prompt": prompt, "n_predict": REPLY, "temperature": 0}
    return Drafts.from_timings(client.post("/completion", request, "timings")["timings"])


def served(lab: Lab, report: Report) -> None:
    """The servers take each prompt in turn, so that a busy moment slows them alike."""
    model, trunk, on_card = graft(lab), lab.folder / "smollm2-trunk.gguf", bool(lab.fork.devices())
    strip(model, trunk, force=True)
    contenders = {
        "stock, plain": (replace(_settings(trunk), invariant=False), lab.stock),
        "fork, plain": (_settings(model, 0), lab.fork),
        "fork, 3 drafts": (_settings(model, 3), lab.fork),
        "fork, drafting": (untuned(_settings(model), lab.fork), lab.fork),
    }
    prompts = questions()[: 24 if on_card else 8]
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(start_server(*how)).client for name, how in contenders.items()
        }
        _in_turn(clients, ["Say hello."], GREEDY)
        for mode, how in (("the recipe's sampling", {"seed": 1}), ("greedy", GREEDY)):
            replies = _in_turn(clients, prompts, how)
            rates = {name: _rate(samples) for name, samples in replies.items()}
            for name, samples in replies.items():
                report.add(f"{mode}, {name}: tok/s", rates[name])
                each = [round(sample.tokens_per_second or 0, 1) for sample in samples]
                report.samples[f"{mode}, {name}, tok/s"] = each
            drafts = [sample.drafts for sample in replies["fork, 3 drafts"]]
            report.add(f"{mode}: tokens a round of 3 drafts", _tokens_a_round(drafts))
            ratio = rates["fork, drafting"] / rates["stock, plain"]
            target = None if how is GREEDY else SPEED_TARGETS[on_card]
            report.add(f"{mode}: times stock's plain decoding", ratio, target)


def lookup(lab: Lab, report: Report) -> None:
    """What long drafts from the prompt gain where a reply repeats it, and cost where not."""
    model, on_card = graft(lab), bool(lab.fork.devices())
    default = untuned(_settings(model), lab.fork)
    contenders = {
        "plain": default.plain(),
        "head alone": replace(default, lookup=0),
        "both": default,
    }
    files = [inspect.getsource(each) for each in (textwrap.dedent, heapq.nsmallest, glob.glob)]
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(start_server(settings, lab.fork)).client
            for name, settings in contenders.items()
        }
        _in_turn(clients, questions()[-2:], GREEDY)
        ordinary = _in_turn(clients, questions()[: 24 if on_card else 6], {"seed": 1})
        copies: dict[str, list[Sample]] = {name: [] for name in clients}
        for file, (name, client) in product(files, clients.items()):
            copies[name].append(_repeated(client, file))
    rates = {name: _rate(samples) for name, samples in copies.items()}
    for name, rate in rates.items():
        report.add(f"repeating a file, {name}: tok/s", rate)
    report.samples["replies"] = [sample.text for sample in copies["both"]]
    report.add(
        "repeating a file: times plain", rates["both"] / rates["plain"], ">= 2" if on_card else None
    )
    loss = 1 - _rate(ordinary["both"]) / _rate(ordinary["head alone"])
    report.add("ordinary replies: loss to lookup, %", 100 * loss, "<= 2")


def _repeated(client: Client, file: str) -> Sample:
    """The reply is begun for it, since so small a model seldom does as it is asked."""
    asked = client.render(f"Write out this file again, unchanged:\n```python\n{file}```")
    request = {"prompt": f"{asked}```python\n{file[:40]}", "n_predict": REPLY, "temperature": 0}
    answer = client.post("/completion", request, "timings")
    rate, drafts = answer["timings"]["predicted_per_second"], Drafts.from_timings(answer["timings"])
    return Sample(answer["content"], None, rate, None, drafts)


def _in_turn(
    clients: Mapping[str, Client], prompts: Sequence[str], how: Mapping[str, object]
) -> dict[str, list[Sample]]:
    replies: dict[str, list[Sample]] = {name: [] for name in clients}
    for prompt in prompts:
        for name, client in clients.items():
            replies[name].append(ask(client, prompt, REPLY, how))
    return replies


def _rate(samples: Sequence[Sample]) -> float:
    timed = [(s.drafts.generated, s.tokens_per_second) for s in samples if s.tokens_per_second]
    return sum(count for count, _ in timed) / sum(count / rate for count, rate in timed)


def identity(lab: Lab, report: Report) -> None:
    """Every fifth prompt is padded to cross a boundary of the cache or of a batch."""
    settings = untuned(_settings(graft(lab)).with_ctx(640), lab.fork)
    found = check_identity(settings, lab.fork, prompts=PROMPTS, tokens=64)
    [run] = found.drafted
    report.add("replies compared, greedy and seeded", found.cases, f"== {2 * PROMPTS}")
    report.add("tokens in them", found.tokens)
    report.add("drafts accepted", run.drafts.accepted, ">= 1000")
    report.add("replies that differ between two plain runs", len(found.control.differences), "== 0")
    report.add("replies that drafting changes", len(run.differences), "== 0")
    resumed = [run for run in found.resumed if run.reused_tokens]
    report.add("resumed replies, identical", sum(run.identical for run in resumed), ">= 1")
    report.add("resumed replies, different", sum(len(run.differences) for run in resumed), "== 0")
    assert found.together
    report.add("replies beside other clients, identical", found.together.identical, ">= 1")
    report.add("replies beside other clients, different", len(found.together.differences), "== 0")
