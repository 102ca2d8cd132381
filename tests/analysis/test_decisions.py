"""Ranking by any metric, scoring a sweep afterwards, standard errors, and which of two runs is better."""

import json

import numpy as np
import pytest
from scipy import stats

from ostro import api
from ostro.cli.main import main
from ostro.evals.statistics import paired_difference, standard_errors
from tests.chats import write_records
from tests.report.test_report import data_of, in_browser
from tests.support import RunFolder, documents, unseen_documents, write_jsonl

WHOLE = {"eval": {"max_tokens": 10**6, "sample_tokens": 0}}


def test_intervals_over_items_hold_zero_19_times_in_20_and_find_a_true_difference():
    draw, covered, found = np.random.default_rng(0), [], []
    for _ in range(2000):
        sizes, hardness = draw.integers(5, 400, 60), draw.normal(3, 1, 60)
        one, other, worse = (
            [
                {"loss": each, "targets": size}
                for each, size in zip(hardness + gap + draw.normal(0, 1, 60) / sizes**0.5, sizes)
            ]
            for gap in (0, 0, 0.08)
        )
        covered.append(not paired_difference(one, other, "loss").is_clear)
        found.append(paired_difference(one, worse, "loss").is_clear)
    print(f"zero is covered in {np.mean(covered):.1%}")
    assert 0.93 < np.mean(covered) < 0.965 and np.mean(found) > 0.99


def test_a_plain_means_error_and_interval_are_scipys():
    one, other = np.random.default_rng(0).random((2, 50))
    items = [[{"accuracy": each} for each in side] for side in (one, other)]
    assert standard_errors(items[0]) == {"accuracy_stderr": pytest.approx(stats.sem(one))}
    assert paired_difference(*items, "accuracy").interval == pytest.approx(
        stats.ttest_rel(one, other).confidence_interval()
    )


def test_mixtures_share_one_tokenizer_and_are_ranked(tiny, tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [text.upper() for text in documents(40, seed=5)])
    recipe = tiny | {"tokenizer": {"train": {"vocab_size": 300}}}
    grid = ["train.steps=2", f"data.train={tiny['data']['train']},{other}", f"run_dir={tmp_path / 'grid'}"]
    result = api.sweep(recipe, grid, nproc=1)
    assert len({RunFolder(run.run_dir).metadata.tokenizer for run in result.runs}) == 1
    assert result.ranked_by == "validation" and api.sweep(recipe, grid, nproc=1) == result


def test_tokenizers_are_ranked_by_bits_per_byte(tiny, tmp_path, caplog):
    recipe = tiny | WHOLE | {"tokenizer": {"train": {"vocab_size": 300}}}
    result = api.sweep(recipe, ["train.steps=2", "tokenizer.train.vocab_size=260,300", f"run_dir={tmp_path}"], nproc=1)
    assert result.ranked_by == "validation:bits_per_byte" and "not be ranked" not in caplog.text
    size = sum(len(json.loads(line)["text"].encode()) for line in open(tiny["data"]["validation"]))  # noqa: SIM115, PTH123
    for run in result.runs:
        (line,) = RunFolder(run.run_dir).evals
        assert line["bytes"] == size and line["bits_per_byte"] == pytest.approx(
            line["loss"] * line["targets"] / size / np.log(2)
        )


@pytest.fixture(scope="module")
def rates(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rates")
    data = write_jsonl(folder / "new.jsonl", unseen_documents(40, 9))
    recipe = tiny | {"eval": tiny["eval"] | {"tasks": [{"task": "lambada", "data": str(data)}]}}
    recipe["trackers"] = {"tensorboard": False}
    return api.sweep(recipe, ["optim.lr=0,0.03", "seed=0,1", f"run_dir={folder / 'grid'}"], nproc=1), data


def test_any_metric_ranks_a_sweep(rates):
    result, _ = rates
    assert result.best == api.sweep(result.folder, rank_by="lambada:loss").best == {"optim.lr": "0.03"}
    assert api.sweep(result.folder, rank_by="lambada:loss:max").best == {"optim.lr": "0"}
    assert api.sweep(result.folder, rank_by="accuracy").ranked_by == "lambada:accuracy"
    unknown = api.sweep(result.folder, rank_by="acuracy")
    assert unknown.best is None and "lambada:accuracy" in unknown.notes[-1]


def test_a_sweep_writes_one_page(rates, tmp_path):
    folder = RunFolder(rates[0].folder).path
    assert list(folder.rglob("*.html")) == [folder / "report.html"]
    assert "optim.lr=0.0" in data_of(folder / "report.html")["runs"][0]["experiment"]["Choices"]
    assert "lambada:accuracy" in in_browser(folder / "report.html", tmp_path)


def test_a_finished_sweep_is_scored_on_new_data(rates, capsys):
    result, data = rates
    with pytest.raises(SystemExit, match="0"):
        main(["eval", result.folder, "--data", str(data), "--nproc", "1", "--json"])
    scored = json.loads(capsys.readouterr().out)
    own = api.evaluate(result.runs[2].run_dir, data=data, per_item=True, nproc=1)
    assert scored["best"] == {"optim.lr": "0.03"} and scored["runs"][2]["loss"] == own["loss"]
    assert len(own["per_item"]) == 40 and 0 < own["loss_stderr"] < 1
    assert sum(each["loss"] * each["targets"] for each in own["per_item"]) == pytest.approx(
        own["loss"] * own["targets"]
    )


def test_compare_says_which_run_is_better(rates):
    idle, _, trained, _ = (run.run_dir for run in rates[0].runs)
    result = api.compare(idle, trained)
    assert result.verdict.better == trained == api.compare(trained, idle).verdict.better
    assert result.verdict.difference.interval[0] > 0 and "seed noise" in result.note
    assert api.compare(idle, idle).verdict is None and api.compare(idle, idle, data=rates[1]).verdict.better is None
    assert api.compare(idle, trained, task="lambada", data=rates[1]).verdict.metric == "accuracy"


def test_an_override_names_a_source():
    recipe = {"data": {"train": [{"path": "a/web.jsonl", "weight": 1}, {"path": "b", "name": "code", "weight": 1}]}}
    loaded = api.load_recipe(recipe, ["data.train.web.weight=2", "data.train.code.weight=3"])
    assert [source.weight for source in loaded.data.train] == [2, 3]
    with pytest.raises(api.InputError, match=r"no one source named cod\. It has: web, code"):
        api.load_recipe(recipe, ["data.train.cod.weight=3"])


LOGGING = """
@extend.loss("logging")
def logging(logits, targets):
    extend.log(peak=logits.detach().max())
    return F.cross_entropy(logits, targets, reduction="none")
"""


def test_the_report_has_a_curve_for_every_logged_value(train, plugin):
    run = train(overrides=plugin(LOGGING) | {"train.loss": "logging"})
    logged = data_of(RunFolder(api.report(run.path)).path)["runs"][0]["logged"]
    assert logged["objective"]["y"] == [line["objective"] for line in run.metrics] and any(
        "peak" in key for key in logged
    )


def test_the_loss_of_averaged_weights_is_better_when_lower(tiny, tmp_path):
    grid = ["train.ema_decay=0.5", "optim.lr=1e-5,1e-2", f"run_dir={tmp_path}"]
    assert api.sweep(tiny, grid, nproc=1, rank_by="validation:ema").best == {"optim.lr": "1e-2"}


def test_dpo_is_ranked_by_accuracy_where_beta_scales_its_loss(tiny, tmp_path):
    pairs = [
        {"prompt": text, "chosen": " the cat", "rejected": " snow"} for text in {each[:12] for each in documents(80)}
    ]
    data = {"train": str(write_records(tmp_path / "pairs.jsonl", pairs)), "validation_fraction": 0.3, "seq_len": 32}
    recipe = tiny | {"data": data, "tokenizer": {"train": {"vocab_size": 270}}}
    grid = ["train.objective=dpo", "train.objective.beta=0.01,1", "train.steps=2", f"run_dir={tmp_path / 'grid'}"]
    assert api.sweep(recipe, grid, nproc=1).ranked_by.endswith(":accuracy")
