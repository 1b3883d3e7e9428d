"""`graft train` from end to end, for seconds, on the real engine."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import torch

from gguf_graft import assets, extras
from gguf_graft.host.cache import sha256_of
from gguf_graft.storage import open_model
from gguf_graft.training import corpus
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.work import Work
from tools import tiny_models

TRUNK, DONOR = assets.SAPLING_TRUNK, assets.SAPLING_DONOR
# The counts end these runs, however slow the machine is.
BRIEF = ("--minutes", 60, "--tokens", 3000, "--epochs", 1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Random, but quick to learn: it says few tokens, and goes mostly by the last one."""
    spec = tiny_models.headless(tiny_models.shared("llama"))
    quiet = [name for name in spec.tensors if "attn_output" in name or "ffn_down" in name]
    values = {name: spec.value(name) / 50 for name in quiet}
    values["output.weight"] = spec.value("output.weight")
    values["output.weight"][300:324] *= 6
    spec = replace(spec, keys={**spec.keys, "{arch}.context_length": 128}, values=values)
    return spec.write(tmp_path_factory.mktemp("llama") / "tiny llama.gguf")


@pytest.fixture
def train(command, fork, tmp_path):
    def run(model, *more):
        return command("train", model, tmp_path / "head.gguf", "--server", fork.bin_dir, *more)

    return run


@pytest.fixture
def work(tmp_path):
    return Work(tmp_path / "head.gguf.training")


def record_of(path):
    return json.loads(open_model(path).metadata.string("graft.training"))


def test_a_model_without_a_head_gets_one_that_drafts(train, command, llama, work, tmp_path):
    done = train(llama, "--minutes", 60, "--tokens", 5000, "--draft-vocab", 384, "--json")
    assert done.code == 0, done.err
    report, head, graft = done.json, tmp_path / "head.gguf", tmp_path / "graft.gguf"
    assert report["needs_fork"] and report["draft_vocabulary"] == 384
    # A head that has learnt nothing is right once in 384.
    assert 2 < report["score"]["tokens_a_round"] <= 4
    assert report["start_score"] is None and not work.folder.exists()

    record = record_of(head)
    assert record["model_sha256"] == sha256_of(llama)
    assert record["command"] == (
        "graft train 'tiny llama.gguf' head.gguf --minutes 60 --tokens 5000 --draft-vocab 384"
    )
    assert record["tokens_a_round"] == round(report["score"]["tokens_a_round"], 3)
    assert str(tmp_path).encode() not in head.read_bytes()
    assert command("merge", llama, head, graft).code == 0
    assert command("strip", graft, "--verify").code == 0
    assert record_of(graft) == record


def test_a_donors_head_is_tuned_on_a_ternary_trunk_and_stays_in_its_layout(train, tmp_path):
    done = train(
        TRUNK, "--from", DONOR, *BRIEF, "--learning-rate", 1e-9, "--quant", "F16", "--json"
    )
    report = done.json
    assert not report["needs_fork"]
    assert report["start_score"]["tokens_a_round"] > 1.5
    # With steps too small to matter, what comes out is what went in.
    assert report["score"]["tokens_a_round"] == pytest.approx(
        report["start_score"]["tokens_a_round"], rel=0.05
    )
    head, donor = open_model(tmp_path / "head.gguf"), open_model(DONOR)
    assert {name: tensor.shape for name, tensor in head.tensors.items()} == {
        name: tensor.shape for name, tensor in donor.tensors.items() if name.startswith("blk.4.")
    }
    assert record_of(tmp_path / "head.gguf")["from"] == DONOR.name


def test_a_head_that_got_worse_is_said_to_be(train, tmp_path):
    done = train(DONOR, *BRIEF, "--learning-rate", 30)
    assert "has a head, so that is tuned" in done.err
    assert done.code == 1 and "worse than the one it began from" in done.err
    record = record_of(tmp_path / "head.gguf")
    assert record["tokens_a_round"] < record["start_tokens_a_round"]


def test_a_nan_loses_no_replies_and_these_hold_the_users_prompts(
    train, on_engine, llama, work, tmp_path
):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("def mean(values): <|im_end|> é\r\n", encoding="utf-16")
    options = (*BRIEF, "--prompts", prompts)
    failed = train(llama, *options, "--learning-rate", 1e30)
    assert failed.refused("NaN") and "--learning-rate 0.01" in failed.err
    assert not work.checkpoint.exists() and not (tmp_path / "head.gguf").exists()

    rows = corpus.read_rows(work.folder, Ranks())
    found = on_engine("reread", model=llama, rows=rows)
    asked = [
        "<|im_start|>user\ndef mean(values): <|im_end|> é<|im_end|>" in row["text"] for row in found
    ]
    assert any(asked) and not all(asked)
    for row in found:
        assert row["text"].endswith("<|im_end|>\n<|im_start|>assistant\n")
        assert row["ends"] == row["text"].count("<|im_start|>") - 1  # the user's stays text
        assert row["error"] < 0.01

    again = train(llama, *options, "--learning-rate", 0.01, "--json")
    assert again.code == 0 and "Resuming" in again.err
    assert again.json["writing_speed"] is None


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)


def test_ctrl_c_and_a_kill_lose_little(train, fork, llama, work, tmp_path):
    def start(*options):
        words = ["train", llama, tmp_path / "head.gguf", "--server", fork.bin_dir, *options]
        command = [sys.executable, "-m", "gguf_graft", *map(str, words), "--minutes", "60"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)

    with start() as writing:
        wait_for(lambda: work.has_replies, writing)
        shards = set(work.folder.glob("*.npz"))
        os.killpg(writing.pid, signal.SIGINT)
        assert writing.wait() == 130 and "Traceback" not in writing.stderr.read()
    assert shards < set(work.folder.glob("*.npz"))  # the replies under way were kept too
    written = corpus.token_count(corpus.read_rows(work.folder, Ranks()))

    with start("--tokens", written, "--epochs", 10**6) as learning:
        wait_for(work.checkpoint.exists, learning)
        children = psutil.Process(learning.pid).children()
        learning.kill()
        assert children and not psutil.wait_procs(children, 60)[1]
    steps = torch.load(work.checkpoint)["progress"]["steps"]

    done = train(llama, "--minutes", 60, "--epochs", 0.001, "--json")
    assert done.code == 0 and done.json["writing_speed"] is None
    assert done.json["steps"] == steps + 1 > 2


def test_two_processes_share_the_work(fork, llama, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    words = ["train", llama, tmp_path / "head.gguf", "--server", fork.bin_dir, "--json"]
    options = ["--minutes", 60, "--tokens", 8000]
    command = [*torchrun, *loopback, "-m", "gguf_graft", *map(str, words + options)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)  # one object, from the first process
    assert record_of(tmp_path / "head.gguf")["processes"] == 2
    # Each wrote half of the tokens, and a step took a batch of up to 1,024 from each.
    assert 6000 < report["tokens"] <= 8100
    assert report["tokens"] * report["epochs"] / report["steps"] > 1024
    assert report["score"]["tokens_a_round"] > 2


def test_bad_input_is_refused_before_any_work(train, command, llama, work, tmp_path, monkeypatch):
    bare, empty = tmp_path / "bare.gguf", tmp_path / "empty.txt"
    command("edit", llama, bare, "--delete", "tokenizer.chat_template")
    empty.write_text("\ufeff\n \n", encoding="utf-8")
    other = tiny_models.headless(tiny_models.FAMILIES["deepseek2"]()).write(tmp_path / "other.gguf")
    command("extract", DONOR, tmp_path / "only.gguf")
    cases = {
        "has no chat template": [bare],
        "a deepseek2 model": [other],
        "is not a whole model": [tmp_path / "only.gguf"],
        "has no rows": [llama, "--prompts", empty],
        "does not suit": [llama, "--from", DONOR],
        "has no MTP head": [llama, "--from", llama],
        "--minutes cannot be 0": [llama, "--minutes", 0],
        "--epochs cannot be nan": [llama, "--epochs", "nan"],
        "--draft-vocab cannot be 5": [llama, "--draft-vocab", 5],
        "cannot store a head as Q3": [llama, "--quant", "Q3"],
        "is not a folder": [llama, "--work", tmp_path / "missing"],
    }
    for cause, arguments in cases.items():
        assert train(*arguments).refused(cause), cause
    assert command("train", llama, llama, "--force").refused("input")
    monkeypatch.setattr(extras, "_installed", lambda module: False)
    assert train(llama).refused("needs torch")
    assert not work.folder.exists()


def test_the_disk_is_checked_first(train, llama, work, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: psutil.disk_usage("/")._replace(free=10**7))
    assert train(llama).refused("has 0.01 GB free, and training needs")
    assert not work.folder.exists()


def test_a_template_that_fails_or_ignores_the_message_is_named(train, command, llama, tmp_path):
    command("edit", llama, tmp_path / "odd.gguf", "--set", "tokenizer.chat_template=Hello")
    assert train(tmp_path / "odd.gguf").refused("does not mark where a user's message lies")


def test_a_model_that_computes_nan_is_called_damaged(train, damaged_donor):
    damaged = damaged_donor("output_norm.weight", lambda data: b"\xff" * len(data))
    assert train(damaged, *BRIEF).refused("not finite")
