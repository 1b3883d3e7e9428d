"""Safetensors checkpoints as donors, with llama.cpp's own converter as the oracle."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gguf_graft as graft
from gguf_graft.engine.sources import fetch_source
from gguf_graft.format.header import FIRST_READ
from gguf_graft.storage import open_model
from gguf_graft.surgery.donors import open_donor
from tests.builders import TRUNK, codes, listing, tensor_bytes, values
from tests.hub_server import COMMIT
from tests.storage.conftest import pauses, site
from tests.surgery.test_on_server import run

__all__ = ["pauses", "site"]

NAMES = ["dense", "tied", "moe", "next"]
INDEX = "model.safetensors.index.json"
TABLES, UNUSED, ATTENTION, MLP = (f"model-{n:05}-of-00004.safetensors" for n in (1, 2, 3, 4))
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5000000\n"
REPO = "hf://owner/repo"


@pytest.fixture(scope="module")
def made(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("checkpoints")
    program = [sys.executable, "-B", "-m", "tests.qwen_checkpoints", fetch_source().tree, folder]
    done = subprocess.run(program, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for name in NAMES:
        graft.strip(folder / f"{name}.gguf", folder / f"{name}-trunk.gguf")
    return folder


@pytest.fixture
def copy(made, tmp_path):
    return lambda name="dense": Path(shutil.copytree(made / name, tmp_path / name))


def described(path, prefix="blk.") -> dict:
    tensors = open_model(path).tensors.values()
    return {t.name: (t.type.name, t.shape, t.read()) for t in tensors if t.name.startswith(prefix)}


def table_of(path: Path) -> dict:
    """Each tensor's dtype, shape, start and end in the file."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    rows = json.loads(data[8:start])
    del rows["__metadata__"]
    return {
        name: (row["dtype"], row["shape"], *(start + at for at in row["data_offsets"]))
        for name, row in rows.items()
    }


def load(folder: Path) -> dict:
    """Take the tensors out of a checkpoint, each as dtype, shape and bytes."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        tensors |= {name: (*row[:2], data[row[2] : row[3]]) for name, row in table_of(path).items()}
        path.unlink()
    (folder / INDEX).unlink(missing_ok=True)
    return tensors


def store(folder: Path, tensors: dict, writer="pt", file="model.safetensors") -> Path:
    rows, data = {"__metadata__": {"format": writer}}, b""
    for name, (dtype, shape, content) in tensors.items():
        offsets = [len(data), len(data := data + content)]
        rows[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    header = json.dumps(rows).encode()
    (folder / file).write_bytes(len(header).to_bytes(8, "little") + header + data)
    return folder


def shifted(tensors: dict, which="norm", by=1.0) -> dict:
    """BF16 norms of the head, as F32 with `by` added."""

    def shift(_, shape, data):
        weights = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
        return "F32", shape, (weights + np.float32(by)).tobytes()

    chosen = [name for name in tensors if re.search(f"mtp.*({which})", name)]
    return tensors | {name: shift(*tensors[name]) for name in chosen}


def configure(folder: Path, **changes) -> None:
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", NAMES)
def test_the_head_is_the_converters(made, out, name):
    report = graft.extract(made / name, out)
    assert (report.findings, report.donor, report.head_blocks) == ([], name, (2,))
    assert report.tensor_count == (15 if name in ("dense", "tied") else 20)
    assert described(out, "") == described(made / f"{name}-mtp.gguf")
    ours, theirs = values(out), values(made / f"{name}-mtp.gguf")
    keys = [key for key in ours if key.startswith((report.architecture, "general.file_type"))]
    assert len(keys) > 11
    assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}


@pytest.mark.parametrize("name", ["dense", "tied"])
def test_tables_on_request(made, out, name):
    graft.extract(made / name, out, embed_tokens=True, shared_head=True)
    ours, theirs = tensor_bytes(out), tensor_bytes(made / f"{name}-mtp.gguf")
    assert ours["blk.2.nextn.embed_tokens.weight"] == theirs["token_embd.weight"]
    output = theirs["output.weight" if name == "dense" else "token_embd.weight"]
    assert ours["blk.2.nextn.shared_head_head.weight"] == output


@pytest.mark.parametrize("name", NAMES)
def test_quantised_as_from_the_converters_file(made, tmp_path, out, name):
    assert graft.extract(made / name, out, quant="Q8_0", embed_tokens=True).requantized > 8
    theirs = graft.extract(made / f"{name}.gguf", tmp_path / "theirs.gguf", quant="Q8_0").output
    assert described(out) == described(theirs)


@pytest.mark.parametrize("name", NAMES)
def test_merged_it_is_the_converters_model_and_strips_back(made, round_trip, out, name):
    trunk = made / f"{name}-trunk.gguf"
    report = round_trip(trunk, made / name)
    assert report.findings == []  # so the tokenizers were compared too
    assert described(report.output, "") == described(made / f"{name}.gguf", "")
    direct = report.output.read_bytes()
    assert round_trip(trunk, graft.extract(made / name, out).output).output.read_bytes() == direct


@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_it_drafts_on_the_server_as_the_converters_model_does(fork, made, out, name):
    expected = run(fork, made / f"{name}.gguf")
    assert len({token for _, token, _ in expected.drafts}) > 3
    assert run(fork, graft.merge(made / f"{name}-trunk.gguf", made / name, out).output) == expected


def test_the_command_needs_no_pytorch(made, out):
    script = (
        "import sys; from gguf_graft.cli.main import run; code = run(sys.argv[1:]); "
        "print(code, {'torch', 'transformers', 'safetensors'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "extract", made / "moe", out, "--quant", "Q4_0"]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "0 set()"


def test_the_donor_is_also_a_head_file(made, out):
    donor = open_donor(made / "moe")
    source = donor.shards[0].source
    out.write_bytes(source.read(0, source.size))
    assert tensor_bytes(out) == {name: tensor.read() for name, tensor in donor.tensors.items()}


def test_every_way_to_name_it_gives_one_file(made, copy, tmp_path, out, monkeypatch):
    expected = graft.extract(made / "dense", out).output.read_bytes()
    folder = copy()
    snapshot = tmp_path / "models--owner--dense/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for path in folder.iterdir():
        (snapshot / path.name).symlink_to(path)
    (folder / "config.json").write_text((folder / "config.json").read_text(), "utf-8-sig")
    monkeypatch.chdir(folder)
    for place in (".", INDEX, "config.json", UNUSED, f"{folder}/", snapshot, snapshot / MLP):
        assert graft.extract(place, out, force=True).output.read_bytes() == expected
    (folder / INDEX).unlink()
    assert graft.extract(folder, out, force=True).output.read_bytes() == expected


def test_a_head_that_the_index_leaves_out(made, copy, out):
    tensors = load(folder := copy())
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    store(store(folder, tensors), head, file="mtp.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / INDEX).write_text(json.dumps(index))
    for place in (folder, folder / "mtp.safetensors"):
        graft.extract(place, out, force=True)
        assert described(out) == described(made / "dense-mtp.gguf")


@pytest.mark.parametrize("name", ["dense", "moe", "next"])
def test_only_the_head_is_fetched(made, site, out, name):
    shutil.copytree(made / name, site.folder, dirs_exist_ok=True)
    graft.extract(REPO, out)
    assert described(out, "") == described(made / f"{name}-mtp.gguf")
    assert all(f"/{COMMIT}/" in path for path, _ in site.hub_requests[1:])
    assert UNUSED not in {file for file, _, _ in site.ranges}
    beyond = [(file, start, end) for file, start, end in site.ranges if end > FIRST_READ]
    assert {file for file, _, _ in beyond} == {ATTENTION, MLP}
    for file in (ATTENTION, MLP):
        wanted, fetched = np.zeros((2, (site.folder / file).stat().st_size), int)
        for tensor, (_, _, start, end) in table_of(site.folder / file).items():
            wanted[start:end] = tensor.startswith("mtp.")
        for _, start, end in (row for row in beyond if row[0] == file):
            fetched[start:end] += 1
        assert not wanted[FIRST_READ:].all()
        assert np.array_equal(fetched[FIRST_READ:] > 0, wanted[FIRST_READ:])


@pytest.mark.parametrize("embed_tokens", [False, True])
def test_a_dry_run_says_what_is_left_to_fetch(made, site, out, embed_tokens, monkeypatch):
    monkeypatch.setattr("gguf_graft.storage.http.FIRST_READ", 16)  # so no tensor comes with it
    shutil.copytree(made / "moe", site.folder, dirs_exist_ok=True)
    trunk = made / "moe-trunk.gguf"
    report = graft.merge(trunk, REPO, dry_run=True, embed_tokens=embed_tokens)
    assert codes(report) == ["tokenizer-unchecked"]  # it is larger than this head
    looked = site.sent
    graft.merge(trunk, REPO, out, embed_tokens=embed_tokens)
    assert site.sent - 2 * looked == report.plan.download_size > 200_000


def test_addresses_of_a_repository(made, site, out, monkeypatch):
    monkeypatch.setattr("gguf_graft.surgery.checkpoint_head._TOKENIZER_SHARE", 10)
    for folder in (site.folder, site.folder / "bf16"):
        shutil.copytree(made / "dense", folder, dirs_exist_ok=True)
    page = "https://huggingface.co/owner/repo"
    repository = (f"{REPO}@v1", f"{REPO}/", f"{REPO}/{INDEX}", page, f"{page}/blob/main/{MLP}")
    subfolder = (f"{REPO}@v1/bf16", f"{page}/tree/main/bf16", site.url("bf16/"))
    for place in (*repository, *subfolder):
        report = graft.merge(made / "dense-trunk.gguf", place, out, force=True)
        assert (report.donor, report.findings) == ("bf16" if place in subfolder else "repo", [])
        assert described(out, "") == described(made / "dense.gguf", "")


def test_addresses_that_are_not_checkpoints(site, command, out):
    shutil.copyfile(site.folder / "donor.gguf", site.folder / "donor")
    for place in (f"{REPO}/donor", site.url("donor")):
        assert graft.extract(place, out, force=True).tensor_count == 16
    assert command("extract", REPO, out).refused("does not name a file")
    site.token = "another"
    assert command("extract", REPO, out).refused("401")


def test_an_interrupted_download_resumes(made, site, out):
    shutil.copytree(made / "moe", site.folder, dirs_exist_ok=True)
    expected = graft.extract(REPO, out.with_name("whole.gguf"), embed_tokens=True)
    whole, site.sent = site.sent, 0

    def fail_late(done, total):
        if done > total // 3 and not site.faults:
            site.faults.extend([503] * 8)

    with pytest.raises(graft.InputError, match="503"):
        graft.extract(REPO, out, embed_tokens=True, progress=fail_late)
    site.faults.clear()
    site.sent = 0
    graft.extract(REPO, out, embed_tokens=True)
    assert out.read_bytes() == expected.output.read_bytes()
    assert site.sent < whole - 100_000


@pytest.mark.parametrize(("writer", "severity"), [("mlx", "note"), ("pt", "warning")])
def test_norms_that_have_their_one_do_not_get_another(made, copy, out, writer, severity):
    store(folder := copy(), shifted(load(folder)), writer)
    [finding] = graft.extract(folder, out).findings
    assert (finding.severity, finding.code) == (severity, "norms-already-shifted")
    assert described(out) == described(made / "dense-mtp.gguf")


@pytest.mark.parametrize("prefix", ["language_model.mtp.", ""])
def test_an_mlx_head_of_experts_whose_norms_were_left_alone(made, copy, out, prefix):
    tensors = load(folder := copy("moe"))
    dtype, (experts, rows, width), data = tensors.pop("mtp.layers.0.mlp.experts.gate_up_proj")
    halves = np.frombuffer(data, "<u2").reshape(experts, 2, -1).swapaxes(0, 1)
    stack = "mtp.layers.0.mlp.switch_mlp.{}_proj.weight".format
    for part, half in zip(("gate", "up"), halves, strict=True):
        tensors[stack(part)] = (dtype, [experts, rows // 2, width], half.tobytes())
    tensors[stack("down")] = tensors.pop("mtp.layers.0.mlp.experts.down_proj")
    head = {prefix + name[4:]: row for name, row in tensors.items() if name.startswith("mtp.")}
    assert graft.extract(store(folder, head, "mlx"), out).findings == []
    assert described(out) == described(made / "moe-mtp.gguf")


@pytest.mark.parametrize(
    ("which", "by", "cause"),
    [
        ("layernorm|._norm.weight", 1, "cannot tell .* but that of attn_norm"),
        ("pre_fc_norm", 1, "cannot tell .* but that of nextn.shared_head_norm"),
        ("norm", 2, r"cannot tell .* is \+1.5"),
        ("k_norm", np.nan, "attn_k_norm holds values that are not finite"),
    ],
)
def test_norms_in_neither_form_are_refused(copy, out, which, by, cause):
    store(folder := copy(), shifted(load(folder), which, by), "mlx")
    with pytest.raises(graft.InputError, match=cause):
        graft.extract(folder, out)


def zeros(dtype: str, *shape: int):
    width = {"F8_E4M3": 1, "BF16": 2}.get(dtype, 4)
    return dtype, shape, bytes(width * int(np.prod(shape)))


PACKED = {
    "FP8": {"weight": zeros("F8_E4M3", 64, 128), "weight_scale_inv": zeros("F32", 1, 1)},
    "MLX": {"weight": zeros("U32", 64, 16), "scales": zeros("BF16", 64, 2)},
    "GPTQ": {
        "qweight": zeros("I32", 16, 64),
        "qzeros": zeros("I32", 1, 8),
        "scales": zeros("BF16", 1, 64),
    },
}


def packed(folder: Path, module: str, scheme: str) -> Path:
    tensors = load(folder)
    del tensors[f"{module}.weight"]
    configure(folder, quantization={"bits": 4})
    return store(folder, tensors | {f"{module}.{n}": row for n, row in PACKED[scheme].items()})


@pytest.mark.parametrize("scheme", PACKED)
def test_a_quantised_head_is_refused(copy, command, out, scheme):
    outcome = command("extract", packed(copy(), "mtp.fc", scheme), out)
    assert outcome.refused(f"weight is stored as {scheme}, not as BF16")


def rotate(folder: Path, name: str) -> None:
    (folder / "hadamard_packing.json").write_text(json.dumps({"tensors": [{"name": name}]}))


EMBEDDINGS = "model.language_model.embed_tokens"
NO_TABLE = {
    "stored as MLX": ("--embed-tokens", lambda f: packed(f, EMBEDDINGS, "MLX")),
    "stored as FP8": ("--shared-head", lambda f: packed(f, "lm_head", "FP8")),
    "stored rotated": ("--embed-tokens", lambda f: rotate(f, f"{EMBEDDINGS}.weight")),
    f"lacks {TABLES}": ("--embed-tokens", lambda f: (f / TABLES).unlink()),
    "LFS pointer": (
        "--shared-head",
        lambda f: [(f / name).write_text(POINTER) for name in (TABLES, UNUSED, "tokenizer.json")],
    ),
}


@pytest.mark.parametrize("cause", NO_TABLE)
def test_what_is_not_the_head_matters_only_when_asked_for(made, copy, command, out, cause):
    option, spoil = NO_TABLE[cause]
    spoil(folder := copy())
    assert command("extract", folder, out, option).refused(cause)
    assert command("extract", folder, out).code == 0
    assert described(out, "") == described(made / "dense-mtp.gguf")


def without(pattern: str):
    return lambda f: store(f, {n: row for n, row in load(f).items() if not re.search(pattern, n)})


FAULTS = {
    "has no MTP head": without("^mtp"),
    "the head lacks mtp.layers.0.mlp.up_proj.weight": without("mtp.*up_proj"),
    "mtp.fc.bias has no place": lambda f: store(f, load(f) | {"mtp.fc.bias": zeros("F32", 64)}),
    "mtp.fc.weight is stored rotated": lambda f: rotate(f, "mtp.fc.weight"),
    "is a deepseek_v3 checkpoint": lambda f: configure(f, model_type="deepseek_v3"),
    "no usable head_dim": lambda f: configure(f, head_dim="32"),
    "is [160, 64], and config.json calls for": lambda f: configure(f, intermediate_size=128),
    "without config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not JSON": lambda f: (f / "config.json").write_text("{"),
    "no safetensors": load,
    f"lacks {MLP}": lambda f: (f / MLP).unlink(),
    f"{MLP} is a Git LFS pointer": lambda f: (f / MLP).write_text(POINTER),
    f"{INDEX} is a Git LFS pointer": lambda f: (f / INDEX).write_text(POINTER),
    "cut short by 9 byte": lambda f: (f / MLP).write_bytes((f / MLP).read_bytes()[:-9]),
    "where it is not": lambda f: shutil.copyfile(f / UNUSED, f / MLP),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_are_named(made, copy, command, tmp_path, out, cause):
    FAULTS[cause](folder := copy())
    assert command("extract", folder, out).refused(cause)
    assert command("merge", made / "dense-trunk.gguf", folder, out).refused(cause)
    assert listing(tmp_path) == ["dense"]


def test_a_sidecar_and_an_output_over_an_input_are_refused(copy, command, out):
    folder = copy()
    assert command("extract", folder, out, "--sidecar").refused("a sidecar needs")
    for name in (MLP, UNUSED, INDEX, "config.json"):
        assert command("extract", folder, folder / name, "--force").refused("one of the inputs")


def test_the_checks_see_a_head_that_does_not_suit(made, copy):
    def found(trunk, donor):
        return set(codes(graft.merge(trunk, donor, dry_run=True)))

    trunk, folder = made / "dense-trunk.gguf", copy()
    assert found(trunk, made / "moe") == {"architecture"}
    assert {"width", "shape", "vocabulary-size"} <= found(TRUNK, folder)
    configure(folder, rope_parameters={"rope_theta": 5})
    assert found(trunk, folder) == {"setting"}
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    tokenizer["model"]["vocab"] = {t: 4095 - n for t, n in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert found(trunk, folder) == {"setting", "tokenizer"}
