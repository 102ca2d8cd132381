import json
import math
import random

import pytest

from ostro import api
from ostro.api import RunError
from ostro.tools.replay import describe
from ostro.tools.replay import replayer as replaying
from ostro.tools.replay.findings import find_trouble
from ostro.tools.replay.replayer import replay_step
from ostro.train.trainer import NO_TARGETS
from tests.faults import flipped_weight, launched
from tests.ranks import on_ranks, train_on
from tests.support import LLAMA, RunFolder, write_jsonl

BASE = LLAMA | {
    "model.width": 32,
    "train": {"steps": 70, "batch_size": 8, "micro_batch_size": 8},
    "optim": {"lr": 0.01, "warmup_steps": 5, "schedule": "constant"},
    "guard": {"enabled": False, "crosscheck_every": 0},
    "checkpoint": {"every": 10, "keep": 10},
    "probes.every": 0,
    "eval.sample_tokens": 0,
}
LR_RISES = {"optim": {"lr": 1.0, "warmup_steps": 0, "schedule": [[1, 0.01], [55, 0.01], [65, 1]]}}


def lines_of(losses, **others):
    return [{"step": step, "loss": loss, "grad_norm": 1.0, "lr": 0.1} | others for step, loss in enumerate(losses, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_the_onset_is_where_the_loss_left_its_course(seed):
    draw = random.Random(seed)
    deviation, onset = draw.uniform(0.01, 0.12), draw.randint(30, 250)
    healthy = [draw.gauss(3 + 3 * math.exp(-step / 60), deviation) for step in range(300)]
    assert find_trouble(lines_of(healthy), [1]) is None
    jumped = [*healthy[: onset - 1], *(draw.gauss(healthy[onset] + 2, deviation) for _ in range(40))]
    trouble = find_trouble(lines_of(jumped), [1])
    assert abs(trouble.onset - onset) <= 2 and trouble.healthy[-1]["step"] == trouble.onset - 1
    assert find_trouble(lines_of([*jumped, *healthy[onset:]]), [1]) is None


def test_a_loss_that_has_settled_on_other_data_is_no_trouble():
    lines = lines_of([3.0] * 100 + [4.0] * 100)
    assert find_trouble(lines, [1]).onset == 101 and find_trouble(lines, [1, 101]) is None


def test_a_step_with_no_targets_sets_no_level_for_the_loss():
    lines = lines_of([3.0] * 40)
    lines[0] |= {"loss": 0.0, "grad_norm": 0.0, "skipped": NO_TARGETS}
    assert find_trouble(lines, [1]) is None


@pytest.fixture(scope="module")
def failed(tiny, tmp_path_factory):
    """Trains each set of overrides once."""
    runs = {}

    def run(overrides):
        if (key := json.dumps(overrides)) not in runs:
            runs[key] = train_on(1, tiny, tmp_path_factory.mktemp("failed") / "run", BASE | overrides)
        return runs[key]

    return run


def verdict_at(run, step, **options):
    return api.replay(run.path, step, nproc=1, **options).verdict


def test_a_learning_rate_that_rose_too_far_is_named_and_no_document_is_blamed(failed):
    run = failed(LR_RISES)
    before = {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}
    result = api.replay(run.path, 70, nproc=1)
    verdict, text = result.verdict, "\n".join(describe(result))
    assert (verdict.cause, verdict.confident, verdict.documents) == ("learning rate", True, [])
    assert 56 <= verdict.began_at <= 62 and result.reproduced and result.checkpoint < 56
    for words in ("Verdict: learning rate (confident)", "largest attention logit", "residual stream's RMS"):
        assert words in text
    assert "Documents" not in text
    assert all(each["usual"] < 100 for each in result.unusual_layers)
    assert before == {path: path.stat().st_mtime_ns for path in run.path.rglob("*")}


def test_a_healthy_step_has_no_verdict(failed):
    verdict = verdict_at(failed(LR_RISES), 52)
    assert (verdict.cause, verdict.began_at, verdict.experiments) == ("none", None, [])


def test_a_record_that_two_replays_contradict_is_the_hardware_and_other_tokens_are_the_data(train):
    run = train()
    lines = list(run.metrics)
    for key, cause in (("fingerprint", "hardware"), ("tokens_checksum", "data")):
        lines[2][key] = "0" * len(lines[2][key])
        run.metrics.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        verdict = verdict_at(run, 5)
        assert (verdict.cause, verdict.confident, verdict.began_at) == (cause, True, 3)


def test_without_experiments_no_cause_is_named(failed, monkeypatch):
    quick = api.replay(failed(LR_RISES).path, 70, nproc=1, quick=True)
    assert (quick.verdict.cause, quick.checkpoint, quick.notes) == ("unknown", 60, [])
    monkeypatch.setattr(replaying, "MAX_DETOUR", 5)
    far = api.replay(failed(LR_RISES).path, 70, nproc=1)
    assert far.verdict == quick.verdict and "no experiments" in far.notes[0]


@pytest.fixture(scope="module")
def with_noise(corpus, tmp_path_factory):
    """Steps 61 to 66 have random letters."""
    draw = random.Random(0)
    texts = ["".join(draw.choices("QWXZJK#%&", k=80)) for _ in range(100)]
    noise = write_jsonl(tmp_path_factory.mktemp("noise") / "noise.jsonl", texts)
    weights = [[[1, 60], [0, 66], [1, 70]], [[0, 60], [1, 66], [0, 70]]]
    return {"data.train": [{"path": str(path), "weight": each} for path, each in zip((corpus, noise), weights)]}


def test_bad_data_is_named_with_its_documents_even_once_it_has_passed(failed, with_noise):
    for step, experiment in ((61, "the weights of step"), (67, "rerun without 6 batches of steps 61 to 66")):
        verdict = verdict_at(failed(with_noise), step)
        assert (verdict.cause, verdict.confident, verdict.began_at) == ("data", True, 61)
        assert {each["file"].rpartition("/")[2] for each in verdict.documents} == {"noise.jsonl"}
        assert any(each["experiment"].startswith(experiment) for each in verdict.experiments)


def test_the_documents_at_fault_are_not_those_of_a_step_that_was_skipped(failed, with_noise):
    run = failed(with_noise | {"guard.skip_steps": [61]})
    for step in (62, 67):
        verdict = verdict_at(run, step)
        assert verdict.cause == "data" and {each["step"] for each in verdict.documents} == {62}


def test_growing_logits_are_told_from_the_learning_rate_of_the_rest(train, tmp_path):
    draw = random.Random(0)
    repeats = write_jsonl(tmp_path / "repeats.jsonl", ["".join(draw.sample("QWXZJK", 3)) * 30 for _ in range(200)])
    settings = BASE | {"data.train": str(repeats), "model.layers": 1, "train.steps": 100}  # text that needs attention
    groups = [{"match": f"*.attention.{name}", "lr_factor": 300} for name in "qk"]
    fork = {"fork.from": str(train("parent", settings).path), "optim.groups": groups, "train.steps": 110}
    result = api.replay(train(overrides=settings | fork).path, 106, nproc=1)
    verdict, weights = result.verdict, [each for each in result.unusual_parameters if each["kind"] == "weight"]
    assert weights and all(each["usual"] < 1 < each["value"] for each in weights)  # not those after step 101
    assert verdict.cause == "attention logits" and verdict.began_at == 102
    assert any("optim.groups" in line for line in verdict.evidence)


def test_too_much_weight_decay_is_not_taken_for_the_learning_rate(train, failed):
    fork = {"fork": {"from": str(failed(LR_RISES).path), "step": 50}, "optim.weight_decay": 20}
    verdict = verdict_at(train(overrides=BASE | fork), 60)
    assert verdict.cause == "unknown" and "weight_decay" in verdict.summary


def test_an_overflow_is_named_if_fp32_is_sound_and_the_learning_rate_if_it_is_not(train, tmp_path):
    verdict = verdict_at(train("scaled", {"train.precision": "fp16", "train.loss_scale": 2**40}), 2)
    assert (verdict.cause, verdict.confident) == ("overflow", True)
    with pytest.raises(RunError, match="diverged"):
        train("wild", {"train.precision": "fp16", "train.loss_scale": 8, "optim.lr": 1e4, "guard.enabled": False})
    run = RunFolder(tmp_path / "wild")
    assert verdict_at(run, run.metrics.last()["step"]).cause == "learning rate"


def test_an_absurd_learning_rate_is_named_though_it_leaves_the_loss_of_a_new_model(train, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        train(overrides=BASE | {"optim": {"lr": 1e6, "warmup_steps": 3}})
    result = api.replay(tmp_path / "run", 2, nproc=1)
    assert result.loss == pytest.approx(math.log(301)) and result.verdict.cause == "learning rate"


@pytest.mark.slow
def test_a_flipped_weight_is_the_hardware(tiny, tmp_path):
    fault = flipped_weight(0, 4, 1000.0, tmp_path / "once")
    settings = {"guard.enabled": False, "guard.crosscheck_every": 0, "parallel.shard": "none"}
    run, _ = launched(tiny, tmp_path / "run", settings, fault, nproc=2)
    verdict = verdict_at(run, 6)
    assert (verdict.cause, verdict.confident, verdict.began_at) == ("hardware", True, 4)


@pytest.mark.slow
def test_two_ranks_reach_the_same_verdict(failed):
    run = failed(LR_RISES | {"train.micro_batch_size": 4, "parallel.shard": "full"})
    one, two = (on_ranks(ranks, replay_step, str(run.path), 70, None, run.recipe.plain()) for ranks in (1, 2))
    assert two[0]["verdict"] == two[1]["verdict"] and one[0]["verdict"]["cause"] == "learning rate"
    assert two[0]["verdict"]["experiments"] == one[0]["verdict"]["experiments"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"parallel.tensor": 2, "model.kv_heads": 2}, {"parallel.pipeline": 2}])
def test_a_divided_model_gets_a_verdict(train, layout):
    run = train(overrides=BASE | LR_RISES | layout | {"train.micro_batch_size": 4}, ranks=2)
    result, _ = on_ranks(2, replay_step, str(run.path), 70, None, run.recipe.plain())
    assert result["reproduced"] and result["verdict"]["cause"] == "learning rate"
