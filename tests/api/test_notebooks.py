"""Sampling, scoring and looking inside, against transformers; and a loaded model in place of a path."""

import pytest
import torch
import transformers

from ostro import api
from tests.support import LLAMA

PROMPTS = ["the cat", "my aunt paints two boats. a heron", "a", "the cat"]
STOCK = {"model_type": "phi3", "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
STOCK |= {"num_attention_heads": 2, "pad_token_id": None}
MODELS = {
    "gpt2": {"model.context": 32},
    "gemma": {"model.preset": "gemma-2-2b", "model.window": 4, "model.context": 32, "model.kv_heads": 1},
    "experts": LLAMA | {"model.experts": 4, "model.expert_width": 16},
    "transformers": {"model": {"implementation": "transformers", "config": STOCK}},
}


def logprobs_of(model, ids, count):
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(1)
    return logprobs[range(count), ids[-count:]].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_samples_and_scores_have_transformers_log_probabilities(train, tmp_path, name):
    ours = api.load(train("run", MODELS[name] | {"data.seq_len": 32, "optim.lr": 0.03}))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        api.export(ours, tmp_path / "export", verify=False)[0].path, attn_implementation="eager"
    )
    found = api.sample(ours, PROMPTS, samples=3, max_tokens=12, temperature=0.7, top_p=0.9)
    for prompt, samples in zip(PROMPTS, found, strict=True):
        ids = ours.tokenizer.encode(prompt)
        for each in samples:
            assert each.logprobs == pytest.approx(logprobs_of(theirs, ids + each.tokens, len(each.tokens)), abs=1e-4)
            assert each.logprobs != pytest.approx(
                logprobs_of(theirs, [7, *ids, *each.tokens], len(each.tokens)), abs=1e-4
            )
    assert len({each.text for samples in found for each in samples}) > 6
    assert (
        api.sample(ours, PROMPTS[:1], samples=3, max_tokens=12, temperature=0.7, top_p=0.9)[0][2].tokens
        == found[0][2].tokens
    )
    for text, scored in zip([*PROMPTS, ""], api.score(ours, [*PROMPTS, ""]), strict=True):
        expected = logprobs_of(theirs, [ours.tokenizer.start_id, *scored.tokens], len(scored.tokens)) if text else []
        assert scored.logprobs == pytest.approx(expected, abs=1e-4) and ours.tokenizer.decode(scored.tokens) == text
    states = theirs(torch.tensor([ours.tokenizer.encode(PROMPTS[1])]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(api.hidden_states(ours, PROMPTS[1]), [each[0] for each in states], atol=1e-4, rtol=0)


@pytest.fixture
def train(train):
    return lambda *given: train(*given).path


def test_tokens_are_drawn_as_often_as_they_are_likely(trained):
    model = api.load(trained.path)
    drawn = torch.tensor(
        [each.tokens[0] for each in api.sample(model, "the", samples=4000, max_tokens=1, temperature=0.5)[0]]
    )
    logits = model.model(torch.tensor([model.tokenizer.encode("the")]))[0, -1]
    gaps = [(drawn.bincount(minlength=301) / 4000 - (logits / each).softmax(0)).abs().sum() for each in (0.5, 1.0)]
    assert gaps[0] < 0.2 < 0.35 < gaps[1]


def test_a_loaded_model_goes_where_a_path_does_with_the_weights_that_it_now_has(trained, tmp_path):
    model, texts = api.load(trained.path), ["the cat sees snow. " * 9, "a heron"]
    before = api.evaluate(model, data=texts)
    assert before == pytest.approx(api.evaluate(trained.path, data=texts, nproc=1)) and api.verify(model).passed
    assert -sum(sum(each.logprobs) for each in api.score(model, texts)) == pytest.approx(
        before["loss"] * before["targets"]
    )
    model.model.blocks[1].mlp.down.weight.data.zero_()
    after, (exported,) = api.evaluate(model, data=texts)["loss"], api.export(model, tmp_path / "export")
    assert (
        after
        == pytest.approx(api.evaluate(exported.path, data=texts, nproc=1)["loss"])
        != pytest.approx(before["loss"])
    )
    assert "changed after loading" in (tmp_path / "export" / "README.md").read_text()


def test_curves_has_every_logged_number_by_step(trained):
    curves = api.curves(trained.path)
    assert curves["loss"] == {line["step"]: line["loss"] for line in trained.metrics}
    assert list(curves["validation/loss"]) == [2, 4] and "fingerprint" not in curves
