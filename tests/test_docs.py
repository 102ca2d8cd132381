import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ostro import api, errors
from ostro.cli.main import main
from tests.chats import TEMPLATE, TOKENS, conversations, write_chats

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
WHOLE_PAGES = ("tutorial", "stages")  # which are scripts


def run_page(name, folder):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(), re.S))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    (folder / "transcript.txt").write_text(done.stdout + done.stderr)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.slow
def test_the_tutorial_through_all_stages_ends_in_a_model_that_answers_and_stops(tmp_path):
    done = run_page("stages.md", tmp_path)
    assert re.search(r"In transformers: <\|user\|>.*<\|assistant\|>[^<]+<\|end\|>\n", done.stdout)
    assert done.stdout.count("the same logits") == 2 and "<|end|>⟧" in done.stdout
    first, *_, last, rewarded = map(float, re.findall(r"Validation loss \(held-out-chat(?::ema)?\): (.*)", done.stdout))
    config = json.loads((tmp_path / "chat-model/config.json").read_text())
    assert rewarded < 10  # characters from the length that it asks for
    assert last < first and config["max_position_embeddings"] == 512 and "yarn" in str(config)


@pytest.mark.slow
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    done = run_page("tutorial.md", tmp_path)
    for words in (
        "identical over the 60 steps",
        "failed, as it should",
        "the same bits as recorded",
        "the same logits",
    ):
        assert words in done.stdout
    assert "ostro replay" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_public_surface_is_what_the_manual_lists():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in api.__all__ if not re.search(rf"`{name}\b", manual) or not getattr(api, name)] == []
    assert sorted(api.__all__) == sorted(name for names in api._MODULES.values() for name in names)


def commands_of(page):
    """Each `ostro` command of a page's blocks, but for those that say that they need more than this machine."""
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
        if not block.startswith("# Needs"):
            yield from (shlex.split(line, comments=True) for line in block.replace("\\\n", " ").splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES[3:] if page.stem not in WHOLE_PAGES], ids=lambda page: page.name
)
def test_every_command_of_the_manual_runs(page, tiny, corpus, tmp_path, monkeypatch):
    """The pages' `recipe.yaml`, `runs/demo` and `runs/chat` are tiny ones, and `ideas.py` is the page's own."""
    if not (commands := list(commands_of(page))):
        return
    monkeypatch.chdir(tmp_path)
    recipe = tiny | {"model": tiny["model"] | {"preset": "llama-2-7b", "context": 64}, "checkpoint": {"every": 2}}
    Path("recipe.yaml").write_text(json.dumps(recipe))
    Path("held-out.jsonl").write_bytes(corpus.with_name("validation.jsonl").read_bytes())
    Path("ideas.py").write_text("".join(re.findall(r"```python\n(# ideas.py.*?)```", page.read_text(), re.S)))
    chat = {"tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": TEMPLATE, "data.seq_len": 64}
    chat |= {"data.train": str(write_chats(Path("chats.jsonl"), conversations(20))), "run_dir": "runs/chat"}
    for overrides in ({"run_dir": "runs/demo"}, chat):
        api.train(recipe, overrides, nproc=1)
    for command in commands:
        assert command[0] == "ostro"
        with pytest.raises(SystemExit) as ended:
            main(command[1:])
        assert ended.value.code == int(command[1] == "compare" and page.stem == "sweeps"), command


def test_a_missing_extra_is_told_with_the_line_that_installs_it():
    with pytest.raises(api.InputError, match=r"needs the package no_such_package\. .*pip install 'wandb>=[\d.]+'$"):
        errors.require("no_such_package", "wandb", "This")
