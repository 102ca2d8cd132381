import json
import math
import random

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.api import InputError
from ostro.evals import tasks as wikitext
from ostro.evals.scoring import Request
from ostro.evals.statistics import is_lower_better
from ostro.tools.inference import evaluate_as_rank
from tests.ranks import on_ranks, train_on
from tests.support import LLAMA, bits, documents, unseen_documents, write_jsonl
from validation.evaluation import lambada_task, local_task

PAGES = [
    " = The cat = \n \n The cat 's boats ( two @-@ masted ) cost 1 @,@ 000 . \n \n"
    ' = = Snow = = \n \n It is " cold " , at 3 ° C ; N \n \n',
    " = A heron = \n \n " + " ".join(documents(3)) + " \n \n",
]


@pytest.fixture(scope="module", params=[None, True], ids=["no BOS", "BOS"])
def model(request, tiny, tmp_path_factory):
    """An export, trained long enough to get some words right."""
    folder = tmp_path_factory.mktemp("model")
    settings = {"tokenizer": {"train": {"vocab_size": 330}, "bos": request.param}, "model.context": 16}
    run = train_on(1, tiny, folder / "run", LLAMA | settings | {"train.steps": 80, "optim.lr": 0.02})
    return api.export(run.path, folder / "export", verify=False)[0].path


def reference(model, task_file):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(task_file.parent), include_defaults=False)
    language_model = HFLM(model, device="cpu", batch_size=4)
    output = lm_eval.simple_evaluate(language_model, tasks=[task_file.stem], task_manager=manager, bootstrap_iters=0)
    return {key.removesuffix(",none"): value for key, value in output["results"][task_file.stem].items()}


def test_lambada_equals_lm_evals(model, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [text.rpartition(" ")[0] for text in documents(40, seed=3)])
    task = lambada_task(tmp_path, data)
    theirs = reference(model, task)
    assert 0 < theirs["acc"] < 1
    for ours in (api.evaluate(model, "lambada", data, nproc=1), api.evaluate(model, f"lm-eval:{task}", nproc=1)):
        assert (ours["accuracy"], ours["perplexity"]) == (theirs["acc"], pytest.approx(theirs["perplexity"], rel=1e-5))


def test_wikitext_equals_lm_evals_from_pages_or_the_raw_file(model, tmp_path):
    from lm_eval.tasks.wikitext.preprocess_wikitext import process_results, wikitext_detokenizer

    cleaned = write_jsonl(tmp_path / "clean.jsonl", [wikitext_detokenizer({"page": page}) for page in PAGES])
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}
    task = local_task(tmp_path, "rolling", cleaned, metric_list=[{"metric": "bits_per_byte"}], **rolling)
    size = sum(len(json.loads(line)["text"].encode()) for line in cleaned.read_text().splitlines())
    through_adapter = api.evaluate(model, f"lm-eval:{task}", nproc=1)["bits_per_byte"]
    assert through_adapter == pytest.approx(reference(model, task)["bits_per_byte"], rel=1e-6)
    words = sum(process_results({"page": page}, [0])["word_perplexity"][1] for page in PAGES)
    (tmp_path / "wiki.raw").write_text(" \n" + "\n".join(PAGES), encoding="utf-8")
    for data in (write_jsonl(tmp_path / "pages.jsonl", PAGES, "page"), tmp_path / "wiki.raw"):
        ours = api.evaluate(model, "wikitext", data, nproc=1)
        assert ours["word_perplexity"] == pytest.approx(2 ** (through_adapter * size / words), rel=1e-6)
        assert ours["bits_per_byte"] == pytest.approx(through_adapter * size / len("".join(PAGES).encode()), rel=1e-6)


def test_detokenizing_equals_lm_evals():
    from lm_eval.tasks.wikitext.preprocess_wikitext import wikitext_detokenizer

    draw, words = random.Random(0), [*"s'\"()[]{}=:;.!?,°N\n", "@-@", "@,@", "@.@", "'s", "word", ""]
    for page in (" ".join(draw.choices(words, k=40)) for _ in range(500)):
        assert wikitext.detokenize(page) == wikitext_detokenizer({"page": page})


def test_choices_and_generation_through_the_adapter_equal_transformers(model, tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from ostro.evals.harness import OstroLM

    ours, theirs = OstroLM(api.load(model)), HFLM(model, device="cpu")
    pairs = [("the cat ", "sees"), ("", "my aunt"), (" ".join(documents(3)), " snow."), ("a heron", " paints two")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    for mine, other in zip(ours.loglikelihood(requests), theirs.loglikelihood(requests)):
        assert mine == (pytest.approx(other[0], abs=1e-4), other[1])
    requests = [Instance("generate_until", {}, ("my aunt", {"until": ["."], "max_gen_toks": 8}), 0)]
    assert ours.generate_until(requests) == theirs.generate_until(requests) != [""]


@pytest.mark.parametrize("stride", [1, 3, 8])
def test_a_sliding_window_scores_each_token_once_after_one_start_token(model, tmp_path, stride):
    text, scorer = " ".join(documents(3)), api.load(model)
    tokens, losses = [scorer.tokenizer.start_id, *scorer.tokenizer.encode(text)], []
    for place in range(1, len(tokens)):
        end = min(len(tokens) - 1, 8 + max(0, math.ceil((place - 8) / stride)) * stride)
        logits = scorer.model(torch.tensor([tokens[max(0, end - 8) : place]]))[0, -1]
        losses.append(F.cross_entropy(logits, torch.tensor(tokens[place])).item())
    result = api.evaluate(
        model, "perplexity", write_jsonl(tmp_path / "a.jsonl", [text]), window=8, stride=stride, nproc=1
    )
    assert (result["targets"], result["loss"]) == (len(losses), pytest.approx(sum(losses) / len(losses), rel=1e-5))
    assert result["bits_per_byte"] == pytest.approx(sum(losses) / len(text.encode()) / math.log(2), rel=1e-5)


@pytest.mark.parametrize(("task", "count"), [("perplexity", 1), ("perplexity", 130), ("lambada", 130)])
def test_totals_are_the_same_on_any_number_of_ranks(trained, tmp_path, task, count):
    order = (
        [(str(trained.path), None)],
        {"task": task, "data": str(write_jsonl(tmp_path / "a.jsonl", documents(count)))},
        1,
    )
    one, two, three = (on_ranks(ranks, evaluate_as_rank, *order)[0] for ranks in (1, 2, 3))
    assert one == two == three and one[0]["items"] == count


@pytest.mark.slow
def test_tasks_run_in_training_on_their_own_schedule_and_change_no_bit(train, tmp_path):
    data = str(write_jsonl(tmp_path / "a.jsonl", documents(13, seed=2)))
    tasks = [{"task": "lambada", "data": data, "every": 4}, {"task": "perplexity", "data": data, "limit": 5}]
    settings = {"model.dropout": 0.1, "eval.every": 3}
    run = train("watched", settings | {"eval.tasks": tasks, "parallel.shard": "full"}, ranks=3)
    harness = train("harness", settings | {"eval.tasks": [f"lm-eval:{lambada_task(tmp_path, data)}"]}, ranks=2)
    assert bits(run) == bits(harness) == bits(train("plain", {"model.dropout": 0.1}))
    results = {(line["task"], line["step"]): line for line in run.evals}
    assert [step for task, step in results if task == "lambada"] == [4, 6]
    assert results["lambada", 6] == api.evaluate(run.path, "lambada", data, nproc=1)
    assert results["perplexity", 3]["flops"] == bits(run)[2]["flops"] and results["perplexity", 3]["items"] == 5
    assert list(harness.evals)[-2]["perplexity"] == pytest.approx(results["lambada", 6]["perplexity"])


def test_validation_never_scores_a_bos(train):
    run = train(overrides={"tokenizer": {"train": {"vocab_size": 300}, "bos": True}, "eval.max_tokens": 10**6})
    assert next(iter(run.evals))["targets"] == sum(
        len(run.tokenizer.encode(text)) + 1 for text in unseen_documents(13, seed=1)
    )


def test_a_request_with_nothing_before_its_target_is_refused(trained):
    scorer = api.load(trained.path)
    assert scorer.log_likelihoods([Request([4, 5], 1)], "mine")[0][0] < 0
    with pytest.raises(InputError, match="no token before its targets"):
        scorer.log_likelihoods([Request([5], 1)], "mine")


def test_a_metrics_direction_is_read_from_any_word_of_its_name():
    assert all(map(is_lower_better, ("val_ppl", "ppl_wiki", "kl_to_teacher", "member/wer,none")))
    assert not any(map(is_lower_better, ("accuracy", "answer_match", "cluster_purity", "ppl/accuracy")))


def test_a_table_across_checkpoints(trained, corpus):
    results = api.evaluate_checkpoints(trained.path, "perplexity", corpus, limit=9, nproc=1)
    assert [(result["step"], result["tokens"]) for result in results] == [(0, 0), (2, 320), (4, 640)]
    assert results[0]["loss"] > results[1]["loss"] > results[2]["loss"]


def test_a_bad_task_is_told_before_the_first_step(train, tmp_path, corpus):
    with pytest.raises(InputError, match="No data file matches"):
        train(overrides={"eval.tasks": [{"task": "lambada", "data": "nowhere.jsonl"}]})
    task = local_task(tmp_path, "typo", corpus, output_type="loglikelihood", doc_to_text="{{txet}}", doc_to_target="a")
    with pytest.raises(InputError, match="txet"):
        train(overrides={"eval.tasks": [f"lm-eval:{task}"]})
    assert not (tmp_path / "run/checkpoints").exists()


def test_sampling_repeats_by_seed_and_goes_on_past_the_window(model):
    samples = [
        api.generate(model, "the cat sees " * 9, max_tokens=30, temperature=1.5, seed=seed) for seed in (0, 0, 1)
    ]
    assert samples[0] == samples[1] != samples[2]
