import json
import os
import pty
import subprocess
import sys
import warnings

import pytest

from ostro.cli.main import main
from tests.chats import TEMPLATE, TOKENS, conversations, write_chats
from tests.ranks import Trainer
from tests.support import write_jsonl


@pytest.fixture
def ostro(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        output, errors = capsys.readouterr()
        assert caught.value.code == status, errors
        return json.loads(output) if "--json" in arguments else output if status < 2 else errors

    return run


def test_every_command_in_words_and_in_json(ostro, recipe_file, corpus, tmp_path):
    run, one = tmp_path / "run", ("--nproc", 1)
    assert "To go on: ostro train" in ostro("train", recipe_file, "--stop-at", 2, *one)
    evaluation = "eval", run, "--task", "perplexity", "--data", corpus, "--limit", 3, *one
    for command, words, keys in [
        (("prepare", recipe_file), "epochs", "documents tokens"),
        (
            ("plan", recipe_file, "model.layers=3"),
            "memory per rank",
            "parameters non_embedding_parameters flops_per_token",
        ),
        (("train", run, *one), "Validation loss", "step fingerprint"),
        (("batch", run, "--step", 2), "train.jsonl, record", "sequences"),
        (("trace", run, "--text", "the cat"), "first trained on at step 1", "matches items documents"),
        (evaluation, "bits_per_byte", "loss perplexity bits_per_byte protocol step tokens flops"),
        ((*evaluation, "--all-checkpoints"), "bits_per_byte", "checkpoints"),
        (("generate", run, "--prompt", "the cat", "--max-tokens", 3), "the cat", "text"),
        (("export", run, tmp_path / "out", "--step", 2), "the same logits", "path"),
        (("verify", run), "Passed", "passed max_kl max_abs_diff first_divergence"),
        (("compare", run, run), "identical", "identical first_differing_step"),
        (("replay", run, "--step", 5, *one), "the same bits", "reproduced first_non_finite"),
        (("audit", run, "--sample", 1, *one), "Passed", "passed stretches"),
        (("status", run), "finished", "runs"),
        (("report", run), "report.html", "path"),
        (("sweep", recipe_file, "seed=0,1", f"run_dir={tmp_path / 'grid'}", *one), "Over seeds", "runs groups"),
        (("launch", "slurm", recipe_file), "sbatch", "script"),
        (("launch", "slurm", recipe_file, "seed=0,1", "--sweep"), "an array of 2 runs", "script runs"),
    ]:
        assert words in ostro(*command)
        assert set(keys.split()) <= ostro(*command, "--json").keys()

    assert "The first to differ is embedding" in ostro("verify", run, "--against", tmp_path / "out", status=1)
    ostro("train", recipe_file, "seed=1", f"run_dir={tmp_path / 'other'}", *one)
    assert "recipe: seed is 0 against 1" in ostro("compare", run, tmp_path / "other", status=1)
    assert ostro("compare", run, tmp_path / "other", "--task", "none", "--json", status=1)["verdict"] is None
    assert "cannot support a fit" in ostro("scaling", tmp_path / "grid", status=2)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (("train", "quikstart"), "such as quickstart"),
        (("train", "quickstart", "steps"), "KEY=VALUE"),
        (("train", "quickstart", "model.heads=5"), "does not divide"),
        (("train", "quickstart", "runtime.device=cuda", "--nproc", 999), "GPU"),
        (("generate", "./nowhere"), "There is no model at ./nowhere"),
        (("generate", "."), "no config.json"),
        (("compare", ".", "."), "not a run folder"),
        (("eval", ".", "--task", "piqa"), "lm-eval:piqa"),
        (("plan", "gpt2-small", "--gpu", "z80"), "h100"),
        (("train", "train.steps=5", "quickstart"), "recipe comes before"),
        (("train", __file__), "quickstart data.train="),
        (("train", "quickstart", "data.train=a.txt,b.txt"), "in brackets"),
        (("train", "quickstart", f"data.train={__file__}x"), "Did you mean"),
        (("eval", "."), "--data"),
    ],
)
def test_a_mistake_exits_with_2_and_a_few_lines(ostro, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    errors = ostro(*command, status=2)
    assert words in errors and len(errors.splitlines()) <= 3
    assert not list(tmp_path.iterdir())


def test_text_from_data_cannot_steer_the_terminal(ostro, train, tmp_path):
    run = train(overrides={"data.train": str(write_jsonl(tmp_path / "a.jsonl", ["\x1b[2J[bold]x"]))})
    output = ostro("batch", run.path, "--step", 1)
    assert "\x1b" not in output and "\\x1b" in output


@pytest.mark.filterwarnings("default")
def test_library_warnings_go_to_the_log_and_not_the_screen(recipe_file, monkeypatch, capsys):
    step = Trainer.next_batch
    monkeypatch.setattr(Trainer, "next_batch", lambda self: warnings.warn("from a library", stacklevel=1) or step(self))
    with pytest.raises(SystemExit):
        main(["train", str(recipe_file), "--nproc", "1"])
    assert "from a library" not in capsys.readouterr().err
    assert "from a library" in next(recipe_file.parent.glob("run/logs/*")).read_text()


def test_a_terminal_gets_a_live_bar(recipe_file):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ostro", "train", recipe_file, "train.steps=60", "--nproc=1"]
    with subprocess.Popen(command, stderr=theirs, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}):
        os.close(theirs)
        shown = b""
        while b"Try next" not in shown:
            shown += os.read(ours, 2**16)
    os.close(ours)
    assert b"\x1b[" in shown and b"tokens/s" in shown and b"left" in shown


def test_a_misplaced_flag_or_argument_gets_the_likely_fix(ostro, trained):
    assert "write train.steps=100" in ostro("train", "quickstart", "--steps", 5, status=2)
    assert "--prompt" in ostro("generate", trained.path, "Once upon", status=2)
    assert "model comes first" in ostro("export", "my-model", trained.path, status=2)


def test_a_run_on_conversations_ends_with_the_command_for_a_chat(ostro, train, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl", conversations(20))
    settings = {"tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": TEMPLATE, "data.train": str(chats)}
    run = train(overrides=settings | {"data.seq_len": 96, "train.steps": 1}, stop_at=0)
    assert '--chat "..."' in ostro("train", run.path, "--nproc", 1)


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(ostro, recipe_file):
    errors = ostro("train", recipe_file, "model.width=65536", "model.layers=1000", "--nproc", 1, status=2)
    assert "Choose a smaller model" in errors
    output = ostro("train", recipe_file, "--nproc", 1)
    assert "Finished" in output and '--prompt "..."' in output
