"""The page at `/`. A tiny npm project stands in for upstream's, except in the browser."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import requests

from gguf_graft import assets
from gguf_graft.engine.fork import SERVER_ONLY, build_fork
from gguf_graft.engine.page import APP, LICENCES
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings
from tests.builders import on_platforms

needs_npm = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")


@pytest.fixture
def build(command, project, monkeypatch):
    """Build with a page whose own build is `script`."""
    monkeypatch.delenv("GRAFT_CHAT_PAGE")
    app = project / APP
    app.mkdir(parents=True)
    (app / "LICENSE").write_text("the page's terms")
    (app / "package-lock.json").write_text('{"lockfileVersion": 3, "packages": {"": {}}}')

    def run(script="mkdir dist && echo hello > dist/index.html"):
        (app / "package.json").write_text(json.dumps({"scripts": {"build": script}}))
        result = command("build-fork", "--cpu", "--stock", "--json", "--source", project)
        assert result.code == 0
        return result

    return run


@needs_npm
def test_the_page_goes_where_the_server_embeds_it(build, home, project):
    made = build().json
    assert made["build"]["chat_page"]
    assert [page.read_text() for page in home.glob(f"work/*/source/{APP}/dist/*")] == ["hello\n"]
    assert "the page's terms" in Path(made["bin_dir"], LICENCES).read_text()
    assert not (project / APP / "dist").exists()


@needs_npm
def test_a_page_that_fails_is_left_out(build):
    result = build("echo Error: no such module; exit 1")
    assert "no chat page: npm run failed" in result.err
    assert not result.json["build"]["chat_page"]


@needs_npm
def test_an_old_node_is_named_and_a_later_build_gets_the_page(build, tmp_path, monkeypatch):
    node = tmp_path / "old/node"
    node.parent.mkdir()
    node.write_text("#!/bin/sh\necho v18.19.0\n")
    node.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(node.parent), prepend=os.pathsep)
        without = build()
    assert "Node.js 20.19 or newer" in without.err
    assert not without.json["build"]["chat_page"]
    later = build().json
    assert (later["bin_dir"], later["build"]["chat_page"]) == (without.json["bin_dir"], True)


def test_the_root_is_the_page_or_says_how_to_get_it(serving, fork):
    root = requests.get(serving().removesuffix("v1"), timeout=30)
    assert root.ok
    for words in ["<html"] if fork.manifest.chat_page else ["API is at /v1", "graft build-fork"]:
        assert words in root.text


@on_platforms("chromium", "npm")
def test_a_conversation_in_a_browser(monkeypatch):
    from playwright.sync_api import expect, sync_playwright

    monkeypatch.delenv("GRAFT_CHAT_PAGE")
    build = build_fork(cpu=True, targets=SERVER_ONLY)
    greedy = ["--temp", "0", "--predict", "24"]
    settings = serve_settings(assets.SAPLING_DONOR, ctx=2048, server_args=greedy)
    with start_server(settings, build) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.client.url)
        for turn, question in enumerate(("Write a function.", "And a class?")):
            page.get_by_role("textbox").fill(question)
            with page.expect_response("**/v1/chat/completions") as exchange:
                page.keyboard.press("Enter")
            asked = exchange.value.request.post_data_json
            roles = [message["role"] for message in asked["messages"]]
            assert roles == ["user", "assistant", "user"][: 2 * turn + 1]
            again = {"messages": asked["messages"]}
            reply = requests.post(f"{server.base_url}/chat/completions", json=again, timeout=60)
            words = re.findall("[a-z]+", reply.json()["choices"][0]["message"]["content"])
            shown = page.get_by_role("group", name="Assistant message").nth(turn)
            expect(shown).to_contain_text(max(words, key=len))
            expect(shown.get_by_role("button", name="Regenerate")).to_be_attached()
            expect(page.get_by_role("button", name="Send")).to_be_attached()
