"""The adapter gives the answers of lm-eval's own transformers back end, or refuses."""

import json

import pytest
import torch

from ostro import api
from ostro.api import InputError
from ostro.evals.sampler import Sampling, chances
from tests.data.test_tokenizer import backend_of, generic, write_tokenizer
from tests.models import edit_json, load_theirs, save_reference
from tests.support import write_jsonl
from validation.evaluation import local_task

WINDOW = 32
PROMPTS = ["the cat", "café 中 ", "<s>the cat</s>the", "the cat, 2024. " * 9]
# A model's family, its kind of tokenizer, that one's settings, and the model's generation settings.
MODELS = {
    "named-bos": ("gpt2", "bytes", generic(bos_token="<s>"), {"eos_token_id": [1, *range(60, 90)]}),
    "added-bos": ("llama", "fallback", generic(bos_token="<s>"), {"repetition_penalty": 1.5, "top_k": 1}),
    "added-eos": ("qwen3", "unigram", generic(clean_up_tokenization_spaces=True), {"max_new_tokens": 11}),
}
OPTIONS = [
    {"max_gen_toks": 6},
    {"max_tokens": 3, "until": "t"},
    {"max_completion_tokens": 8, "until": ["e", "a", "<"], "do_sample": False, "temperature": 0.7, "num_beams": 1},
    {"max_new_tokens": 5, "until": [""]},
    {"max_gen_toks": 5, "temperature": 1.0, "top_p": 1e-6},
    {"max_gen_toks": 5, "do_sample": True, "temperature": 1e-6, "top_k": 0},
    {"max_gen_toks": 5, "do_sample": True, "temperature": 2.0, "min_p": 1.0},
    {"max_gen_toks": 6, "repetition_penalty": 3.0, "suppress_tokens": list(range(0, 40, 2))},
    {"max_gen_toks": 20, "max_length": 16},
]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    family, kind, settings, generation = MODELS[request.param]
    folder = write_tokenizer(tmp_path_factory.mktemp("model"), kind, settings)
    length = {"n_positions" if family == "gpt2" else "max_position_embeddings": WINDOW}
    save_reference(family, folder, vocab_size=backend_of(kind).get_vocab_size() + 20, eos_token_id=1, **length)
    edit_json(folder / "generation_config.json", generation | {"do_sample": True, "_from_model_config": ...})
    return folder


@pytest.fixture(scope="module")
def both(folder):
    from lm_eval.models.huggingface import HFLM

    from ostro.evals.harness import OstroLM

    return OstroLM(api.load(folder)), HFLM(str(folder), device="cpu")


def requests(arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


def test_generation_equals_lm_evals(both):
    asked = requests((prompt, options) for options in OPTIONS for prompt in PROMPTS)
    ours, theirs = (model.generate_until(asked) for model in both)
    assert ours == theirs
    assert len(set(ours)) > len(PROMPTS)


def test_scores_equal_lm_evals(both):
    pairs = [("", "the cat"), ("", "<s>the"), ("the cat", " the</s>"), *((prompt, " cat 20") for prompt in PROMPTS)]
    ours, theirs = (model.loglikelihood(requests(pairs)) for model in both)
    assert ours == [(pytest.approx(score, abs=1e-4), greedy) for score, greedy in theirs]
    ours, theirs = (model.loglikelihood_rolling(requests((prompt,) for prompt in PROMPTS)) for model in both)
    assert ours == pytest.approx(theirs, rel=1e-5) and len({round(score, 2) for score in ours}) == len(PROMPTS)


@pytest.mark.parametrize("folder", ["named-bos"], indirect=True)
def test_what_cannot_be_answered_as_lm_eval_does_is_refused(both):
    for options, named in (
        ({"num_beams": 4}, "num_beams = 4"),
        ({"temperature": 1.0, "typical_p": 0.5}, "typical_p"),
        ({"frequency_penalty": 1.0}, "frequency_penalty"),
        ({"do_sample": True}, "temperature above 0"),
        ({"temperature": 1.0, "top_p": 2}, "top_p"),
        ({"until": [1]}, "until"),
        ({"max_gen_toks": WINDOW}, "must also hold a prompt"),
        ({"max_length": 2}, "no room"),
    ):
        with pytest.raises(InputError, match=named):
            both[0].generate_until(requests([("the cat", {"max_gen_toks": 4} | options)]))
    with pytest.raises(InputError, match="continuation gives no tokens"):
        both[0].loglikelihood(requests([("the cat", "")]))


@pytest.mark.parametrize("folder", ["named-bos"], indirect=True)
def test_generate_stops_at_any_eos_of_the_list(folder):
    from transformers import AutoTokenizer

    tokenizer, reference, scorer = AutoTokenizer.from_pretrained(folder), load_theirs(folder), api.load(folder)
    ends = []
    for prompt in (f"the {number}</s>{chr(97 + number)}" * (1 + number % 3) for number in range(12)):
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = reference.generate(
            ids, max_new_tokens=9, do_sample=False, suppress_tokens=list(range(len(tokenizer), 288))
        )
        *said, last = new[0, ids.shape[1] :].tolist()
        ends.append(last in range(60, 90))
        said += [] if last in reference.generation_config.eos_token_id else [last]
        assert api.generate(scorer, prompt, max_tokens=9, temperature=0) == tokenizer.decode(said)
    assert any(ends)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(0, 0.6, 0), (20, 0.8, 0), (7, 1, 0), (0, 0.9, 0.2), (0, 0, 0)])
def test_sampling_draws_from_transformers_distribution(top_k, top_p, min_p):
    from transformers import generation

    logits = 2 * torch.randn(1, 100, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    theirs = generation.TopKLogitsWarper(top_k or 100)(None, logits / 1.3)
    theirs = generation.MinPLogitsWarper(min_p)(None, generation.TopPLogitsWarper(top_p)(None, theirs))
    ours = chances(logits[0], Sampling(temperature=1.3, top_k=top_k, top_p=top_p, min_p=min_p))
    torch.testing.assert_close(ours / ours.sum(), theirs[0].softmax(0))
    assert (ours == 0).any()


def test_the_task_file_that_is_named_is_run_and_not_a_copy_beside_it(trained, tmp_path):
    keys = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "metric_list": [{"metric": "bits_per_byte"}]}
    task = local_task(tmp_path, "mine", write_jsonl(tmp_path / "a.jsonl", ["the cat"]), doc_to_target="text", **keys)
    alone = api.evaluate(trained.path, f"lm-eval:{task}", nproc=1)
    copy = tmp_path / "an-older-copy.yaml"
    copy.write_text(json.dumps(json.loads(task.read_text()) | {"doc_to_target": "{{text}} zzz"}))
    results = [api.evaluate(trained.path, f"lm-eval:{each}", nproc=1)["bits_per_byte"] for each in (task, copy)]
    assert alone["bits_per_byte"] == results[0] != results[1]


def test_generation_options_are_checked_before_the_first_step(train, corpus, tmp_path):
    keys = {"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "text"}
    task = local_task(tmp_path, "beams", corpus, generation_kwargs={"max_gen_toks": 4, "num_beams": 2}, **keys)
    with pytest.raises(InputError, match="num_beams"):
        train(overrides={"eval.tasks": [f"lm-eval:{task}"]})
    assert not (tmp_path / "run/checkpoints").exists()
