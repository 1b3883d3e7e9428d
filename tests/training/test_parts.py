"""The pieces of training that need no engine."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gguf_graft import assets
from gguf_graft.errors import InputError, OutputError
from gguf_graft.host import machine
from gguf_graft.host.machine import Card
from gguf_graft.measure.drafting import Drafts
from gguf_graft.progress import SILENT, Observer
from gguf_graft.storage import open_model
from gguf_graft.training import loss, tables
from gguf_graft.training.batches import batches
from gguf_graft.training.budget import Budget
from gguf_graft.training.corpus import Row, held_out, read_rows, write_shard
from gguf_graft.training.lesson import Lesson, TrainOptions
from gguf_graft.training.optimizer import Optimizer
from gguf_graft.training.ranks import Ranks
from gguf_graft.training.sampling import sample
from gguf_graft.training.work import Purpose, Work


def make_rows(count, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for length in random.integers(8, 90, count):
        tokens = random.integers(1, 1000, length).astype(np.int32)
        rows.append(Row(tokens, np.repeat(tokens[:, None], 4, 1).astype(np.float16), 5))
    return rows


@pytest.mark.parametrize("size", [1000, 49152, 151669])
def test_sampling_follows_the_probabilities_at_each_temperature(size):
    random = np.random.default_rng(0)
    logits = np.full((50, size), -30, np.float32)
    logits[:, [7, size - 1]] = np.log([0.75, 0.25])

    def share(temperature):
        temperatures = np.full(50, temperature, np.float32)
        drawn = np.concatenate([sample(logits, temperatures, random) for _ in range(12)])
        assert set(drawn) <= {7, size - 1}
        return np.mean(drawn == 7)

    assert share(0) == 1
    assert share(0.5) == pytest.approx(0.9, abs=0.04)
    assert share(1) == pytest.approx(0.75, abs=0.05)


def test_the_written_gradient_is_that_of_the_loss(monkeypatch):
    monkeypatch.setattr(loss, "_AFTER_A_MISS", 1.0)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 3 * 40 * 4)
    torch.manual_seed(0)
    outputs = torch.randn(3, 10, 8, requires_grad=True)
    states, matrix, following = torch.randn(10, 8), torch.randn(40, 8), torch.arange(10) - 1
    wanted = (states @ matrix.T / loss._TEMPERATURE).softmax(-1)
    drafted = (outputs @ matrix.T).log_softmax(-1)
    entropy, agreement = (wanted * drafted).sum(-1), (wanted * drafted.exp()).sum(-1).log()
    (-torch.lerp(entropy, agreement, loss._AGREEMENT)[:, 1:].sum()).backward()
    found = loss.gradient(outputs, states, following, matrix)
    assert torch.allclose(found, outputs.grad, atol=1e-4)


def test_the_optimizer_solves_a_least_squares_problem():
    torch.manual_seed(0)
    start = {"wide": torch.randn(8, 16), "tall": torch.randn(16, 8), "norm": torch.ones(8)}
    goal = {name: weight + torch.randn_like(weight) / 4 for name, weight in start.items()}
    optimizer = Optimizer(start, torch.device("cpu"), torch.bfloat16)
    for step in range(200):
        sum((w.float() - goal[n]).square().sum() for n, w in optimizer.weights.items()).backward()
        optimizer.step(0.05 * (1 - step / 200), 1.0)
    for name, weight in optimizer.exact.items():
        assert (weight - goal[name]).norm() < 0.1 * (start[name] - goal[name]).norm()


def test_an_epoch_scores_each_reply_token_once():
    rows = make_rows(60)
    source, seen, left = batches(rows, 256, 4096, np.random.default_rng(0)), Counter(), 60
    jumped = False
    while left:
        batch = next(source)
        assert batch.tokens.size <= 256
        assert (batch.states[..., 0] == batch.tokens).all()
        assert (np.diff(batch.positions) > 0).all() and batch.positions.max() < 4096
        jumped |= np.diff(batch.positions).max() > 100
        seen.update(batch.tokens.flatten()[batch.scored + 1].tolist())
        left -= len(batch.tokens)
    assert seen == Counter(token for row in rows for token in row.tokens[row.reply :].tolist())
    assert jumped


def test_a_row_longer_than_a_batch_keeps_its_end():
    row = Row(np.arange(100, dtype=np.int32), np.zeros((100, 4), np.float16), 90)
    batch = next(batches([row], 40, 64, np.random.default_rng(0)))
    assert batch.tokens.flatten()[batch.scored + 1].tolist() == list(range(90, 100))


def test_shards_are_shared_out_and_a_damaged_one_is_left(tmp_path):
    for rank in range(3):
        write_shard(tmp_path, Ranks(rank, 3), make_rows(4, rank))

    def keys(rows):
        return [(row.key, row.states.tobytes()) for row in rows]

    assert keys(read_rows(tmp_path, Ranks(0, 2))) == keys(make_rows(4, 0) + make_rows(4, 2))
    assert keys(read_rows(tmp_path, Ranks(1, 2))) == keys(make_rows(4, 1))
    for pattern in ("0-*.npy", "1-*.npz"):
        [path] = tmp_path.glob(pattern)
        path.write_bytes(path.read_bytes()[:200])
    assert keys(read_rows(tmp_path, Ranks())) == keys(make_rows(4, 2))


def test_the_same_few_prompts_are_held_out_in_any_order():
    rows = make_rows(80)
    chosen = [row.key for row in held_out(rows + rows)]
    assert len(set(chosen)) == 10
    assert chosen == [row.key for row in held_out(rows[::-1])]
    assert [len(held_out(rows[:count])) for count in (0, 1, 2)] == [0, 0, 1]


def test_the_draft_vocabulary_is_the_commonest_with_the_end_token():
    counts = torch.tensor([0, 0, 5, 0, 9, 0, 0, 1])
    assert tables.commonest(counts, 5, [6]).tolist() == [0, 2, 4, 6, 7]


@pytest.mark.parametrize(
    ("drafts", "expected"),
    [(Drafts(9, 12, 4), 2), (Drafts(7, 6, 6), 3), (Drafts(9, 24, 0), 1), (Drafts(1, 0, 0), 1)],
)
def test_a_round_gives_only_the_tokens_that_the_reply_kept(drafts, expected):
    assert drafts.tokens_a_round(1, 3) == expected


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def budget(cards=(), ranks=None, **options):
    model, chosen = open_model(assets.SAPLING_TRUNK), TrainOptions(**options)
    return Budget(model, Lesson.of(model, None, chosen), chosen, list(cards), ranks or Ranks())


def test_a_smaller_card_gets_smaller_batches_and_then_the_cpu():
    def on(free):
        return budget([Card("CUDA0: a card", free, free)])

    large, small, tiny = on(12 << 30), on(3 << 30), on(1 << 29)
    assert large.writing(512).slots == 256 > on(1 << 30).writing(2048).slots > 1
    assert large.learning(SILENT).batch > small.learning(SILENT).batch >= 512
    heard = Notes()
    assert not tiny.learning(heard).on_card
    assert "runs on the CPU" in heard.notes[0]
    assert tiny.writing(512).gpu_layers == 0


def test_too_little_memory_is_told_first(monkeypatch):
    monkeypatch.setattr(machine, "usable_memory", lambda: 5 << 20)
    for plan in (lambda: budget().learning(SILENT), lambda: budget().writing(512)):
        with pytest.raises(InputError, match=r"too little memory: .* needs .* 0\.01 GB are free"):
            plan()


def test_the_phases_fit_in_the_minutes_and_processes_share_the_tokens(tmp_path):
    plan = budget(minutes=2)
    schedule = plan.schedule(plan.writing(512), plan.learning(SILENT))
    assert 0 < schedule.written < schedule.learnt < schedule.scored == 120
    assert budget(ranks=Ranks(1, 4), tokens=1000).tokens(Work(tmp_path)) == 250


def test_work_is_never_mixed_with_another_runs(tmp_path):
    work, purpose = Work(tmp_path / "head.gguf.training"), Purpose("m", "p", None, 512)
    with work.opened(purpose, 0) as clock:
        clock.count(100)
        clock.note()
        write_shard(work.folder, Ranks(), make_rows(3))
        with pytest.raises(OutputError, match="another graft"), work.opened(purpose, 0):
            pass
    tuned = replace(purpose, start="s")
    with work.opened(tuned, 0) as clock:  # the replies serve any head
        assert clock.spent >= 100
    work.checkpoint.touch()
    for other, cause in ((purpose, "--from"), (replace(tuned, model="n"), "model")):
        with pytest.raises(InputError, match=f"another {cause}"), work.opened(other, 0):
            pass
    assert work.has_replies


def test_the_folder_stays_until_the_other_processes_are_done(tmp_path):
    work = Work(tmp_path / "head.gguf.training")
    with ThreadPoolExecutor() as pool, work.opened(Purpose("m", "p", None, 512), 1) as clock:
        assert not wait([pool.submit(work.remove)], timeout=0.3).done
        clock.note()
    assert not work.folder.exists()


def test_a_folder_of_the_users_is_not_taken_for_work(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="not graft's"):
        Work(tmp_path).opened(Purpose("m", "p", None, 512), 0).__enter__()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_unfinished_work_of_version_1_resumes(tmp_path):
    sample = Path(__file__).parents[1] / "samples/training/work-v1"
    work = Work(shutil.copytree(sample, tmp_path / "work"))
    with work.opened(Purpose("model", "prompts", None, 512), 0) as clock:
        assert clock.earlier == 42
    rows = read_rows(work.folder, Ranks())
    assert [(row.prompt, len(row.tokens), row.states.sum()) for row in rows] == [
        ([0, 1], 3, 36),
        ([0, 1], 5, 100),
    ]
