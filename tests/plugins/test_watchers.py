"""Callbacks, evaluation tasks, trackers, statistics, readers and losses."""

import json
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ostro import api, extend
from ostro.api import InputError
from ostro.ops.plan import CHUNK_LOGITS
from tests.plugins.test_examples import FOLDER
from tests.support import RunFolder, bits, documents


class Diary(extend.Callback):
    def __init__(self):
        self.seen, self.process = [], None

    def on_start(self, launch):
        self.seen.append(("start", launch.step))

    def before_step(self, step):
        self.seen.append(("before", step))

    def on_step(self, step):
        self.seen.append(("step", step.step))
        self.process, self.table = os.getpid(), step.weight("embedding.tokens")
        step.log(half=step.loss / 2, slope=step.gradient("blocks.1.mlp.up.weight").norm())
        with pytest.raises(KeyError, match=r"Did you mean embedding\.tokens"):
            step.weight("embeding.tokens")
        if step.step == 2:
            step.stop()

    def on_evaluation(self, result):
        self.seen.append((result["task"], result["step"]))

    def on_end(self, reason):
        self.seen.append(("end", reason))


def test_a_scripts_callbacks_run_in_the_script_once_on_any_number_of_processes(tiny, tmp_path):
    runs = []
    for nproc in (1, 2):
        settings = {"run_dir": tmp_path / str(nproc), "eval.every": 2, "parallel.shard": "full"}
        result = api.train(tiny, settings, nproc=nproc, callbacks=[diary := Diary()])
        steps = [("before", 1), ("step", 1), ("before", 2), ("step", 2)]
        assert diary.seen == [("start", 0), *steps, ("validation", 2), ("end", "callback")]
        assert diary.process == os.getpid() and (result.step, result.reason) == (2, "callback")
        assert torch.equal(diary.table, api.load(result).model.embedding.tokens)
        runs.append(bits(RunFolder(result.run_dir)))
    assert runs[0] == runs[1] and all(line["half"] == line["loss"] / 2 and line["slope"] > 0 for line in runs[0])


def test_a_misspelt_hook_or_a_plain_function_is_refused(tiny):
    misspelt = type("Mine", (extend.Callback,), {"on_step_end": print})()
    for callback, words in ((misspelt, "on_step_end, which is never called"), (print, "subclass")):
        with pytest.raises(InputError, match=words):
            api.train(tiny, callbacks=[callback])


def test_tasks_trackers_and_statistics(train, plugin, tmp_path):
    code = """
    import json

    @extend.task("surprise")
    def surprise(scorer, text: str = "the cat", limit=None):
        ids = scorer.tokenizer.encode(text)
        ((likelihood, _),) = scorer.log_likelihoods([extend.Request(ids, 1)], "surprise")
        return {"nats": -likelihood, "limit": limit, "drawn": torch.rand(())}

    @extend.tracker("file")
    class File(extend.Tracker):
        def __init__(self, run_dir):
            self.path = run_dir / "tracked"

        def add(self, entry):
            with self.path.open("a") as file:
                print(json.dumps(entry.scalars), file=file)

    @extend.statistic("positive")
    def positive(x):
        return {"share": extend.Mean((x > 0).float().mean(), x.numel())}
    """
    settings = plugin(code) | {"trackers.custom": ["file"], "probes.every": 6}
    settings |= {"probes.parameters": {"norm.weight": ["positive"]}}
    settings["eval.tasks"] = [{"task": "surprise", "limit": 3, "options": {"text": "a heron sees"}}]
    one, two = train("one", settings), train("two", settings, ranks=2)
    (result,) = (line for line in one.evals if line["task"] == "surprise")
    assert list(one.evals) == list(two.evals) and result["limit"] == 3 and bits(one) == bits(train("plain"))
    again = api.evaluate(one.path, "surprise", options={"text": "a heron sees"}, nproc=1)
    assert again["nats"] == pytest.approx(result["nats"])
    tracked = [json.loads(line) for line in (two.path / "tracked").read_text().splitlines()]
    assert [line["train/loss"] for line in tracked if "train/loss" in line] == [line["loss"] for line in one.metrics]
    assert any(line.get("weight/norm.weight/positive.share") == 1 for line in tracked)


def test_a_reader_gives_the_tokens_of_its_documents_and_is_part_of_their_key(train, plugin, tmp_path, tiny):
    (tmp_path / "text.bars").write_text("|".join(documents(300)))
    code = "extend.reader('bars')(lambda path, mark='|': path.read_text(){}.split(mark))"
    source = {"data.train": {"path": str(tmp_path / "text.bars"), "format": "bars"}}
    run = train("run", plugin(code.format("")) | source)
    assert api.batch(run.path, 1).sequences[0].documents[0].record
    assert api.prepare(run.path).tokens == api.prepare(tiny).tokens
    assert api.prepare(run.path, {"data.train.0.format.mark": "."}).documents > 300
    assert api.prepare(tiny, plugin(code.format("[:99]")) | source).tokens < 99
    with pytest.raises(InputError, match=r'(?s)UnicodeDecodeError.*ideas\.py", line 5'):
        api.prepare(tiny, plugin("extend.reader('bars')(lambda path: (b'\\xff'.decode() for _ in 'x'))") | source)


class Largest(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() == 2 and result.shape[1] == 301 and len(result) != 16:
            self.rows = max(self.rows, len(result))
        return result


def test_a_loss_of_ones_own_sees_chunks_and_matches_the_built_in_one(train, plugin, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 8 * 301)
    settings = {"model.logit_cap": 3, "train.z_loss": 0.01, "eval.sample_tokens": 0}
    code = "extend.loss('same')(lambda logits, targets: F.cross_entropy(logits, targets, reduction='none'))"
    with Largest() as largest:
        ours = train("ours", settings | plugin(code) | {"train.loss": "same"})
    assert largest.rows == 8
    for mine, theirs in zip(ours.metrics, train("theirs", settings).metrics, strict=True):
        expected = [theirs["loss"], theirs["loss"], theirs["grad_norm"]]
        assert [mine["loss"], mine["objective"], mine["grad_norm"]] == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_cannot_work_is_refused(train, plugin, tiny, tmp_path):
    with pytest.raises(InputError, match="reduction='none'"):
        train("run", plugin("extend.loss('mean')(lambda a, b: F.cross_entropy(a, b))") | {"train.loss": "mean"})
    settings = {"plugins": [FOLDER / "label_smoothing.py"], "train.loss": "smoothed", "parallel.tensor": 2}
    with pytest.raises(InputError, match=r"loss smoothed needs the logits of the whole vocabulary"):
        api.train(tiny, settings | {"run_dir": tmp_path / "split"}, nproc=2)
