"""The vocabulary of an imported model or of a fork grows, and what it knew stays."""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from ostro import api
from tests.chats import TOKENS
from tests.models import load_theirs, save_reference
from tests.support import bits

ADDED = {"tokenizer.add_tokens": TOKENS}


def rows(run, step, name, count, slot=None):
    checkpoint = run.checkpoints.at(step)
    return (checkpoint.source(slot) if slot else checkpoint.source())(name, range(count))


@pytest.mark.parametrize(("family", "size"), [("gpt2", 301), ("llama", 303), ("neox", 320)])
@pytest.mark.parametrize("how", ["add_tokens", "another tokenizer"])
def test_an_imported_model_grows(train, tokenizer_folder, corpus, tmp_path, family, size, how):
    base = shutil.copytree(tokenizer_folder, tmp_path / "base")
    save_reference(family, base, vocab_size=size)
    model = load_theirs(base)
    with torch.no_grad():  # spare rows may hold anything
        model.get_output_embeddings().weight[301:] *= 30
    model.save_pretrained(base)
    reference = AutoTokenizer.from_pretrained(base)
    reference.add_tokens(TOKENS, special_tokens=True)
    reference.save_pretrained(tmp_path / "extended")
    section = {"path": None, "add_tokens": TOKENS} if how == "add_tokens" else str(tmp_path / "extended")
    settings = {"model": {"from": str(base)}, "tokenizer": section, "train.steps": 2}
    train(overrides=settings, stop_at=1)
    run = train(overrides=settings)
    api.export(run.path, tmp_path / "out", step=0)

    grown, ids = load_theirs(tmp_path / "out"), torch.tensor([reference.encode("the cat sees two boats")])
    before, after = model(ids).logits[..., :301], grown(ids).logits
    assert after.shape[-1] == max(size, 306) and torch.allclose(before, after[..., :301], atol=1e-5)
    assert after[..., :306].softmax(-1)[..., 301:].sum(-1).max() < 5 / 301
    assert len(grown.get_input_embeddings().weight[301:306].unique(dim=0)) == 5
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("".join(TOKENS)) == list(range(301, 306))
    assert not set(grown.generation_config.suppress_tokens or ()) & set(range(306))


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_a_fork_grows_with_the_same_bits_on_three_ranks(train, tiny, optimizer):
    parent = train("parent", {"train.steps": 2, "optim.name": optimizer, "train.ema_decay": 0.9})
    settings = ADDED | {"fork.from": str(parent.path), "train.steps": 4}
    fork = train("fork", settings)
    train("sharded", settings | {"parallel.shard": "full"}, ranks=3, stop_at=3)
    assert bits(train("sharded", settings)) == bits(fork)
    assert torch.equal(rows(fork, 2, "embedding.tokens", 301), rows(parent, 2, "embedding.tokens", 301))
    average = rows(fork, 2, "embedding.tokens", 306, "ema")
    assert torch.equal(average[:301], rows(parent, 2, "embedding.tokens", 301, "ema")) and average[301:].any(1).all()
    assert fork.recipe.model.vocab_size == 306 and api.audit(fork.path, nproc=1).passed
    width = fork.recipe.model.width
    assert api.plan(tiny, settings | {"run_dir": "none"}).parameters == api.plan(parent.path).parameters + 5 * width


def test_a_fork_of_a_fork_adds_more_and_resumes_by_the_same_command(train, tmp_path):
    first = train("first", ADDED | {"train.steps": 1})
    settings = {"run_dir": tmp_path / "second", "fork.from": first.path, "train.steps": 3}
    settings |= {"tokenizer.add_tokens": ["<|more|>"]}
    api.train(first.path, settings, nproc=1, stop_at=2)
    tokenizer = api.load(api.train(first.path, settings, nproc=1).run_dir).tokenizer
    assert tokenizer.encode_prompt("<|user|><|more|>") == [301, 306]


def test_an_ordinary_token_cannot_be_added(train):
    with pytest.raises(api.InputError, match="'a', which is an ordinary token already"):
        train(overrides={"tokenizer.add_tokens": ["a"]})
