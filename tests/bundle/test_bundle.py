"""Real bundles. The first one compiles ggml's CPU libraries once more, for any processor."""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

import gguf_graft as graft
from gguf_graft import assets
from gguf_graft.bundle import trial
from gguf_graft.bundle.audit import audit
from gguf_graft.bundle.card import Credits
from gguf_graft.bundle.pack import pack
from gguf_graft.bundle.validation import Check
from gguf_graft.engine.builds import Build
from gguf_graft.errors import CheckFailed, ServerError
from gguf_graft.measure.drafting import Drafts, sample_drafts
from gguf_graft.recipe.catalog import load_recipe
from gguf_graft.results.files import Figure, load_result, make_result, save_result
from gguf_graft.results.markdown import number
from gguf_graft.results.subject import Subject, model_files
from gguf_graft.serving.client import Client
from gguf_graft.serving.server import claim_port, logged_child
from gguf_graft.storage.checksums import encode_sums
from tests import builders
from tests.builders import DONOR, TRUNK, TRUNKS, codes, listing, sha256
from tests.companions import projector
from tests.hub_server import COMMIT
from tools.tiny_models import FAMILIES, SHARED, headless, with_draft_vocabulary

SAMPLES = Path(__file__).parents[1] / "samples/publishing"
NAME = "my graft.gguf"


def result_on(model: Path, path: Path, passed: bool = True) -> Path:
    subject = Subject(model_files(model, "model"))
    figures = [Figure("rate", 1234.5, "tok/s")]
    save_result(make_result("probe", subject, figures=figures, passed=passed), path)
    return path


@pytest.fixture(scope="module")
def merged(tmp_path_factory) -> Path:
    return graft.merge(TRUNK, DONOR, tmp_path_factory.mktemp("model") / NAME).output


@pytest.fixture(scope="module")
def bundle(fork, merged) -> Path:
    settings = graft.serve_settings(merged, server_args=["--alias", "it's $(mine)"])
    results = [result_on(merged, merged.parent / "audit.json")]
    credits = Credits("Apache-2.0", base_models=["owner/base"])
    return pack(settings, merged.parent / "made", fork, results=results, credits=credits).folder


@pytest.fixture
def copy(bundle, tmp_path) -> Path:
    """As a download leaves it: somewhere else, and with nothing marked as a program."""
    return shutil.copytree(bundle, tmp_path / "мой $folder", copy_function=shutil.copyfile)


@contextmanager
def served(script: Path, *flags, **variables):
    """With no cache, no Python and no inherited library path."""
    tools = script.parent.parent / "tools"
    tools.mkdir(exist_ok=True)
    for name in {"dirname", "readlink", "uname", "grep", "chmod"} - set(listing(tools)):
        (tools / name).symlink_to(shutil.which(name))
    port = claim_port("127.0.0.1", 0)
    env = {"PATH": str(tools), "PORT": str(port), "LLAMA_ARG_THREADS": "1", **variables}
    client, log = Client(f"http://127.0.0.1:{port}"), tools / "log"
    with logged_child(["/bin/sh", script, *flags], env, log) as process:
        while not client.is_healthy():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield client, process.pid


def test_a_moved_bundle_runs_on_its_own_files_and_the_c_library(copy):
    with served(copy / "serve.sh", "--top-k", "7", CONTEXT="1k") as (client, pid):
        assert sample_drafts(client).acceptance > 0.3
        properties = client.get("/props")
        mapped = set(re.findall(r" (/.*)", Path(f"/proc/{pid}/maps").read_text()))
        assert b"GGML_CUDA_BATCH_INVARIANT=1" in Path(f"/proc/{pid}/environ").read_bytes()
    defaults = properties["default_generation_settings"]
    assert (defaults["n_ctx"], defaults["params"]["top_k"]) == (1024, 7)
    assert properties["model_alias"] == "it's $(mine)"
    outside = {Path(name).name for name in mapped if ".so" in name and str(copy) not in name}
    assert outside
    assert all(re.match(r"ld-|lib(c|m|dl|rt|pthread)[.-]", name) for name in outside), outside

    listed = subprocess.check_output(["ldd", copy / "bin/llama-server"], text=True)
    elsewhere = {line.split()[0] for line in listed.splitlines() if str(copy) not in line}
    assert {Path(name).name for name in elsewhere if "vdso" not in name} == outside
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=copy, check=True)
    for variable in ("PORT", "CONTEXT", "DRAFTING"):
        done = subprocess.run(["sh", copy / "serve.sh"], env={variable: "1;x"}, capture_output=True)
        assert (done.returncode, f"{variable} must be".encode() in done.stderr) == (2, True)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="looks for x86 instructions")
def test_its_cpu_library_stops_at_avx2(bundle, fork):
    [library] = bundle.glob("bin/libggml-cpu*")
    assert library.read_bytes() != (fork.bin_dir / library.name).read_bytes()
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", library])
    assert b"%ymm" in code
    assert not re.search(rb"%zmm|%k[0-7]|vpdpbusd", code)


def test_it_holds_its_source_and_licences_and_no_folder_of_this_machine(bundle, fork):
    for patch in assets.PATCHES.glob("*.patch"):
        assert (bundle / "source/patches" / patch.name).read_bytes() == patch.read_bytes()
    assert "sha256" in (bundle / "source/upstream.toml").read_text()
    for name in (
        "model/LICENSE",
        "llama.cpp/LICENSE",
        "llama.cpp/tinyBLAS-LICENSE",
        "graft/NOTICE",
    ):
        assert "Copyright" in (bundle / "licenses" / name).read_text()
    assert "GCC Runtime Library Exception" in (bundle / "licenses/NOTICE").read_text()
    assert not any(path.is_symlink() for path in bundle.rglob("*"))
    for path in (*bundle.glob("**/*.json"), bundle / "README.md", bundle / "serve.sh"):
        assert not any(str(folder) in path.read_text() for folder in (bundle.parent, fork.bin_dir))


def test_every_figure_of_the_card_is_in_the_result_that_it_links_to(bundle):
    card = ModelCard.load(bundle / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", ["owner/base"])
    [(path, shown)] = re.findall(r"\]\((results/.*?)\) \| ([\d,.]+) \| passed", card.text)
    assert (path, shown) == (
        "results/audit_.json",
        number(load_result(bundle / path).figures[0].value),
    )
    tried = load_result(bundle / "results/trial.json").data
    assert [bool(tried[side][0]["drafts"]["drafted"]) for side in ("replies", "plain")] == [1, 0]


def resum(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "SHA256SUMS"]
    hashes = {path.relative_to(folder).as_posix(): sha256(path) for path in files}
    (folder / "SHA256SUMS").write_bytes(encode_sums(hashes))


def test_the_audit_finds_each_kind_of_change(command, bundle, copy):
    outcome = command("audit", copy, "--json")
    assert (outcome.code, outcome.json["bundle"], outcome.json["findings"]) == (0, "full", [])

    def after(name: str, content: bytes | None, new_sums: bool = False) -> set[str]:
        (copy / name).unlink(missing_ok=True)
        if content is not None:
            (copy / name).write_bytes(content)
        if new_sums:
            resum(copy)
        report = audit(copy)
        (copy / name).unlink(missing_ok=True)
        for original in filter(Path.exists, (bundle / name, bundle / "SHA256SUMS")):
            shutil.copyfile(original, copy / original.relative_to(bundle))
        assert not report.passed
        return set(codes(report))

    [library] = (f"bin/{path.name}" for path in bundle.glob("bin/libggml-base*"))
    foreign = result_on(TRUNK, copy.parent / "foreign.json").read_bytes()
    assert after("README.md", b"Twice as fast.") == {"checksum-mismatch"}
    assert after("bin/libggml-cuda.so", (bundle / library).read_bytes()) == {"unlisted-file"}
    assert after(library, None, new_sums=True) == {"missing-library"}
    assert after(NAME, TRUNK.read_bytes(), new_sums=True) == {"other-model"}
    assert after("results/trial.json", foreign, new_sums=True) == {"other-model"}
    assert after("validation.json", b"{") == {"damaged"}
    for name in (NAME, "validation.json", "SHA256SUMS"):
        assert after(name, None) == {"missing-file"}


def test_a_split_model_with_a_drafter_and_a_projector(command, fork, bundle, tmp_path):
    split = [fork.bin_dir / "llama-gguf-split", "--split-max-tensors", "30", TRUNK, tmp_path / "t"]
    subprocess.run(split, check=True, capture_output=True)
    sidecar = graft.extract(DONOR, tmp_path / "mtp.gguf", sidecar=True).output
    shard, out = tmp_path / "t-00002-of-00002.gguf", tmp_path / "out"
    more = ["--mmproj", projector(256).write(tmp_path / "mmproj.gguf"), "--lookup", 2]
    outcome = command("pack", shard, out, "--draft-model", sidecar, *more, "--cpu", "--json")
    found = outcome.json["validation"]
    assert [file["role"] for file in found["models"]] == ["model", "model", "draft", "mmproj"]
    assert {check["name"]: check["passed"] for check in found["checks"]}["identity"]
    assert '-md "$here"/mtp.gguf' in (out / "serve.sh").read_text()
    assert audit(out).passed


def short_graft(folder: Path, family: str) -> tuple[Path, Path]:
    """A trunk, and its graft with a head that has a draft vocabulary."""
    spec = FAMILIES[family]()
    trunk = headless(spec).write(folder / "trunk.gguf")
    donor = with_draft_vocabulary(spec, range(0, 512, 2), table=False).write(folder / "donor.gguf")
    return trunk, graft.merge(trunk, donor, folder / NAME).output


def test_the_card_of_a_shared_head_says_which_server_runs_it(command, fork, bundle, tmp_path):
    _, model = short_graft(tmp_path, "gemma3")
    checks = command("pack", model, tmp_path / "out", "--cpu", "--json").json["validation"][
        "checks"
    ]
    assert {check["name"]: check["passed"] for check in checks}["identity"]
    card = (tmp_path / "out/README.md").read_text()
    assert "a head for gemma3 and a draft vocabulary. Use the server in this folder." in card
    unpatched = Build(fork.server, replace(fork.manifest, patches=[]))
    with pytest.raises(ServerError, match="the stock build cannot run"):
        pack(graft.serve_settings(model), tmp_path / "stock", unpatched, trial=False)


def test_a_model_that_does_not_load_leaves_no_bundle(command, fork, bundle, tmp_path):
    run = ["pack", builders.model().write(tmp_path / "m.gguf"), tmp_path / "out", "--cpu"]
    assert command(*run).code == 1
    run[1] = graft.edit(DONOR, run[1], values={"tokenizer.ggml.pre": "new"}, force=True).output
    assert command(*run).code == 2
    assert "unknown pre-tokenizer" in command(*run, "--no-trial").err
    assert listing(tmp_path) == ["m.gguf"]
    assert command("pack", DONOR, *run[2:], "--no-trial").code == 0
    assert "| serves | **not run** |" in (tmp_path / "out/README.md").read_text()


def test_the_trial_fails_if_drafting_is_absent_or_changes_a_token(merged):
    settings = graft.serve_settings(merged)
    reply = trial.Reply("", "", [1, 2], Drafts(2, 1, 1))
    differing = trial.TrialReport(512, [reply], [replace(reply, tokens=[1, 3])])
    with pytest.raises(CheckFailed, match="drafting changes"):
        trial.judge(differing, settings, patched=True)
    checks, [warning] = trial.judge(differing, replace(settings, invariant=False), patched=True)
    assert ([check.name for check in checks], warning.code) == (["serves"], "different")
    idle = [replace(reply, drafts=Drafts(2))]
    with pytest.raises(CheckFailed, match="not drafting"):
        trial.judge(trial.TrialReport(512, idle, idle), settings, patched=True)


def test_what_is_refused_before_anything_is_written(command, fork, merged, tmp_path, damaged_donor):
    out = tmp_path / "out"
    foreign = result_on(TRUNK, tmp_path / "r.json")
    for cause, more in {
        "was not measured on": ["--results", foreign],
        "cannot read": ["--license", tmp_path / "absent"],
        "not a Hub repository": ["--base-model", "a b"],
        "only to a thin bundle": ["--trunk", TRUNK],
        "cannot be built into serve.sh": ["--", "--port", 1],
        "a file that the bundle would not have": ["--", "--chat-template-file", foreign],
        "does not apply with --thin": ["--thin", "--draft-model", DONOR],
    }.items():
        assert command("pack", merged, out, *more).refused(cause)
    faulty = damaged_donor("blk.0.attn_norm.weight", lambda data: b"\xff" * len(data))
    outcome = command("pack", faulty, out)
    assert (outcome.code, "fails its audit" in outcome.err) == (1, True)
    with pytest.raises(graft.InputError, match="not built from this graft's pinned source"):
        pack(graft.serve_settings(merged), out, Build(fork.server))
    assert listing(tmp_path) == ["damaged.gguf", "r.json"]


def test_force_replaces_only_a_bundle_that_holds_nothing_else(command, merged, tmp_path):
    out = tmp_path / "out"
    run = ["pack", merged, out, "--thin"]
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert command(*run, "--force").refused("is not a bundle")
    (out / "notes.txt").rename(tmp_path / "notes.txt")
    assert command(*run).code == 0
    assert command(*run).refused("already exists")
    assert command(*run, "--force", "--results", out / "results").refused("holds the input")
    assert command("pack", DONOR, out, "--thin", "--force").refused("no grafted head")
    assert audit(out).passed
    assert command(*run, "--force", "--intro", tmp_path / "notes.txt").code == 0
    assert "\n\nmine\n\n" in (out / "README.md").read_text()
    (out / "README.md").write_text("mine")
    assert command(*run, "--force").refused("README.md in")
    (tmp_path / "notes.txt").rename(out / "notes.txt")
    assert command(*run, "--force").refused("holds notes.txt")
    assert listing(tmp_path) == ["out"]


@pytest.mark.parametrize("layout", [{}, {"embed_tokens": True}, {"reference_layout": True}])
def test_a_thin_bundle_gives_the_model_back(command, site, tmp_path, layout):
    model, out = graft.merge(TRUNK, DONOR, tmp_path / NAME, **layout).output, tmp_path / "thin"
    site.stated["trunk.gguf"] = sha256(TRUNK)
    failed = result_on(model, tmp_path / "r.json", passed=False)
    options = ["--trunk", "hf://owner/repo/trunk.gguf", "--draft", 3, "--results", failed]
    assert command("pack", model, out, "--thin", *options).code == 0
    assert [path.name for path in out.rglob("*.gguf")] == ["my graft.head.gguf"]
    recipe = load_recipe(out)
    assert recipe.inputs["trunk"].location == f"hf://owner/repo@{COMMIT}/trunk.gguf"
    assert recipe.serve.draft == 3
    assert "**FAILED**" in (out / "README.md").read_text()
    assert codes(audit(out)) == ["failed-result"]
    assert command("recipe", "run", out, tmp_path / "again").code == 0
    assert sha256(tmp_path / "again" / NAME) == sha256(model)


def test_a_thin_bundle_carries_an_edit(command, merged, tmp_path):
    values = {"tokenizer.chat_template": "é {{ messages[0].content }}\r\n", "My.List": "[1, 2]"}
    values |= {"qwen35.rope.freq_base": "0.1", "my.flag": "false"}
    model = graft.edit(merged, tmp_path / NAME, values=values, delete=["general.name"]).output
    assert command("pack", model, tmp_path / "thin", "--thin").code == 0
    run = ["recipe", "run", tmp_path / "thin", tmp_path / "again", "--input", f"trunk={TRUNK}"]
    assert sha256(Path(command(*run, "--json").json["model"])) == sha256(model)


@pytest.mark.parametrize("family", SHARED)
def test_a_thin_bundle_of_a_shared_head_holds_none_of_the_trunk(command, tmp_path, family):
    (trunk, model), out = short_graft(tmp_path, family), tmp_path / "thin"
    assert command("pack", model, out, "--thin", "--trunk", trunk).code == 0
    assert not graft.inspect(out / "my graft.head.gguf").head.shared_head
    assert f"llama.cpp to read a head for {family}" in (out / "README.md").read_text()
    assert command("recipe", "run", out, tmp_path / "again", "--input", f"trunk={trunk}").code == 0
    assert sha256(tmp_path / "again" / NAME) == sha256(model)


def test_the_card_of_a_model_that_stock_runs_asks_for_no_fork(tmp_path):
    model = graft.merge(TRUNKS["Q2_0"], DONOR, tmp_path / NAME).output
    folder = pack(graft.serve_settings(model), tmp_path / "thin", thin=True).folder
    assert "cannot load" not in (folder / "README.md").read_text()


def test_a_thin_bundle_claims_only_what_it_checked(command, site, merged, tmp_path):
    out = tmp_path / "out"
    assert command("pack", merged, out, "--thin", "--trunk", TRUNKS["Q2_0"]).refused(
        "not the trunk"
    )
    old = graft.merge(TRUNK, DONOR, tmp_path / "old.gguf", graft_format=1).output
    edited = graft.edit(old, tmp_path / "e.gguf", values={"general.name": "New"}).output
    assert command("pack", edited, out, "--thin").refused("no merge would give")
    made = pack(graft.serve_settings(merged), out, thin=True, trunk=f"{site.url('trunk.gguf')}?k=1")
    unhashed = Check("trunk", None, "its size is right, but its server states no hash")
    assert made.validation.checks[-1] == unhashed
    assert load_recipe(out).inputs["trunk"].location == site.url("trunk.gguf")
    shutil.copytree(out, site.folder, dirs_exist_ok=True)
    assert len(audit("hf://owner/repo", scan=True).verified) == len(made.files) - 1


def test_the_frozen_bundles(command, tmp_path):
    folder = shutil.copytree(SAMPLES / "thin-v1", tmp_path / "thin")
    # Its head is only an outline, which could not load. The bundle around it is whole.
    assert (set(codes(audit(folder))), audit(folder).bundle) == ({"missing-tensor"}, "thin")
    trunk = builders.SAMPLES / "trunk.gguf"
    made = command("recipe", "run", folder, tmp_path / "out", "--input", f"trunk={trunk}", "--json")
    assert sha256(Path(made.json["model"])) == sha256(builders.SAMPLES / "merged-v1.gguf")

    record = json.loads((SAMPLES / "validation-v1.json").read_text())
    (folder / "validation.json").write_text(json.dumps(record))
    assert audit(folder).bundle == "full"
    (folder / "validation.json").write_text(json.dumps(record | {"format_version": 4}))
    assert command("audit", folder).refused("newer format")


@pytest.mark.parametrize("named", [["--trunk", TRUNK], []])
def test_the_command_suggested_for_a_thin_bundle_works(
    command, merged, tmp_path, monkeypatch, named
):
    monkeypatch.chdir(tmp_path)
    suggested = command("pack", merged, "thin", "--thin", *named).out.rpartition("To try it: ")[2]
    for line in suggested.split(" && "):
        assert command(*shlex.split(line)[1:]).code == 0
    assert sha256(tmp_path / merged.stem / merged.name) == sha256(merged)
    assert "recipe.toml model --input " in (tmp_path / "thin/README.md").read_text()
