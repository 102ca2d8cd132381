"""Runs on conversations: the loss, the bits, the export and generation."""

import json
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from ostro import api
from ostro.cli.main import main
from ostro.runtime.world import World
from tests.automodel.recipes import model_of
from tests.chats import MARKED, TEMPLATE, TOKENS, as_transformers, conversations, write_chats
from tests.models import load_theirs
from tests.ranks import open_trainer, train_on
from tests.support import LLAMA, bits

ANSWER = "snow in the café 雪"
CHATS = conversations(60)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "chat.jinja").write_text(TEMPLATE)
    return {
        "tokenizer.add_tokens": TOKENS,
        "tokenizer.chat_template": str(folder / "chat.jinja"),
        "data.train": str(write_chats(folder / "chats.jsonl", CHATS)),
        "data.validation": str(write_chats(folder / "held.jsonl", CHATS[:9])),
        "data.seq_len": 96,
        "eval.max_tokens": 10**4,
    }


@pytest.fixture(scope="module")
def tuned(tiny, chat, tmp_path_factory):
    """A model that has learned one answer, and its export."""
    folder = tmp_path_factory.mktemp("tuned")
    chats = [[*each[:-1], {"role": "assistant", "content": ANSWER}] for each in CHATS if len(each) < 4]
    settings = {"data.train": str(write_chats(folder / "same.jsonl", chats)), "optim.lr": 0.02, "model.width": 32}
    settings |= {"train.steps": 80, "train.batch_size": 2, "guard.enabled": False}
    run = train_on(1, tiny, folder / "run", chat | settings | LLAMA | {"model.context": 96})
    api.export(run.path, folder / "export")
    return run, folder / "export"


def masked_loss(folder, chats, masked=True):
    """By transformers alone, one conversation at a time."""
    model, tokenizer, total, count = load_theirs(folder), AutoTokenizer.from_pretrained(folder), 0.0, 0
    for messages in chats:
        ids, mask = map(torch.tensor, as_transformers(tokenizer, messages, MARKED))
        losses = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total += losses[mask[1:] | (not masked)].sum().item()
        count += int((mask[1:] | (not masked)).sum())
    return total / count


@pytest.mark.parametrize(("seq_len", "micro_batch_size"), [(96, 1), (250, 4), (600, 2)])
def test_the_loss_is_an_independent_masked_loss(train, chat, tuned, seq_len, micro_batch_size):
    settings = {"data.seq_len": seq_len, "train.micro_batch_size": micro_batch_size, "train.batch_size": 4}
    settings |= {"model": {"from": str(tuned[1]), "context": 600}, "tokenizer": None, "train.steps": 1}
    run = train(overrides={"data.train": chat["data.train"]} | settings)
    seen = [CHATS[each.record - 1] for sequence in api.batch(run.path, 1).sequences for each in sequence.documents]
    (line,) = run.metrics
    assert len(seen) > 4 and line["loss"] == pytest.approx(masked_loss(tuned[1], seen), abs=1e-5)
    assert abs(line["loss"] - masked_loss(tuned[1], seen, masked=False)) > 1e-2


def test_validation_and_eval_score_the_assistants_turns(chat, tuned):
    (run, export), held = tuned, chat["data.validation"]
    expected = pytest.approx(masked_loss(export, CHATS[:9]), abs=1e-5)
    assert [line["loss"] for line in run.evals if line["task"] == "validation"][-1] == expected
    assert api.evaluate(run.path, data=held, nproc=1)["loss"] == expected
    with pytest.raises(api.InputError, match=r"8 conversation.* exceed the window"):
        api.evaluate(run.path, data=held, window=30, nproc=1)


@pytest.mark.parametrize(
    "model",
    [
        {"model.context": 96},
        LLAMA | {"model.context": 96},
        LLAMA | {"model.context": 96, "model.experts": 4, "model.expert_width": 16},
        "llama",
        "gpt_oss",
    ],
    ids=["learned positions", "rope", "mixture", "transformers", "transformers' mixture"],
)
def test_a_packed_conversation_has_the_loss_that_it_has_alone(tiny, chat, tmp_path, model):
    recipe, model = (
        (tiny | model_of(model, max_position_embeddings=96), {}) if isinstance(model, str) else (tiny, model)
    )
    settings = {"data.train": str(write_chats(tmp_path / "random.jsonl", conversations(40, seed=7))), "optim.lr": 0.05}
    run = train_on(1, recipe, tmp_path / "run", chat | model | settings | {"train.steps": 6}, stop_at=3)
    batches, compared, leaks = run.batches(), 0, []
    with open_trainer(run.recipe, batches, World()) as trainer, torch.no_grad():
        trainer.begin(run.checkpoints.exactly(3).source())
        for step in (4, 5, 6):
            batch = trainer.batch(step)
            with torch.enable_grad():
                packed = trainer.forward_backward(batch)
            rows = batches.read(batch.windows)
            for inputs, targets, losses in zip(*map(torch.from_numpy, (rows.inputs, rows.targets)), packed):
                starts = torch.from_numpy(rows.starts[compared % len(packed)]).tolist()
                compared += 1
                for start, stop in pairwise([*(at for at, flag in enumerate(starts) if flag or not at), len(inputs)]):
                    alone = F.cross_entropy(
                        trainer.model(inputs[None, start:stop])[0], targets[start:stop], reduction="none"
                    )
                    torch.testing.assert_close(losses[start:stop], alone, atol=2e-5, rtol=0)
                leaks.append(
                    (F.cross_entropy(trainer.model(inputs[None])[0], targets, reduction="none") - losses).abs().max()
                )
    assert max(leaks) > 1e-3  # with no masks


def test_a_mixture_of_text_and_chat_has_the_same_bits_on_three_ranks_and_across_a_resume(train, chat, corpus):
    sources = [{"path": str(corpus), "weight": 1}, {"path": chat["data.train"], "weight": 2}]
    settings = chat | {"data.train": sources, "data.validation": None, "data.validation_fraction": 0.1}
    settings |= {"train.ema_decay": 0.8}
    train("broken", settings, ranks=3, stop_at=3)
    broken, whole = train("broken", settings), train("whole", settings)
    assert bits(broken) == bits(whole) and list(broken.evals) == list(whole.evals)
    assert {"held-out", "held-out-chat", "held-out-chat:ema"} <= {line["name"] for line in whole.evals}
    ends = [run.checkpoints.at(6).manifest for run in (broken, whole)]
    assert ends[0]["ema_fingerprint"] == ends[1]["ema_fingerprint"] != ends[1]["fingerprint"]
    assert bits(train("other", settings | {"data.pack": "stream"}, stop_at=1))[0] != bits(whole)[0]
    replay = api.replay(whole.path, 4, nproc=1)
    assert replay.reproduced and min(each["loss"] for each in replay.documents) > 5  # of the targets alone


def test_a_resume_refuses_another_template_or_other_tokens(train, chat):
    train(overrides=chat, stop_at=0)
    for key, value in {"chat_template": "x" + TEMPLATE, "add_tokens": [*TOKENS, "<|more|>"]}.items():
        with pytest.raises(api.InputError, match=f"tokenizer.{key} is not as it was"):
            train(overrides=chat | {f"tokenizer.{key}": value})


def test_a_fork_and_a_comparison_name_another_template(train, chat, caplog):
    caplog.set_level("INFO", "ostro")
    parent = train(overrides=chat, stop_at=1)
    other = chat | {"tokenizer.chat_template": "x" + TEMPLATE, "fork": {"from": str(parent.path), "step": 0}}
    fork = train("fork", other, stop_at=1)
    assert "the chat template has changed" in caplog.text
    assert "the chat templates differ" in str(api.compare(parent.path, fork.path))


def test_conversations_that_are_too_long_are_told_and_never_cut(tiny, chat, caplog):
    with pytest.raises(api.InputError, match=r"11 of the 60 .* too long .*data\.seq_len=54"):
        api.prepare(tiny, chat | {"data.seq_len": 40})
    skipping = {key: {"path": chat[key], "on_error": "skip"} for key in ("data.train", "data.validation")}
    api.prepare(tiny, chat | skipping | {"data.seq_len": 40})
    assert "of the 60 conversations of chats are too long for a sequence, and are left out" in caplog.text
    with pytest.raises(api.InputError, match="Every conversation of chats is too long"):
        api.prepare(tiny, chat | {"data.seq_len": 4})


def test_the_export_answers_in_transformers_and_stops(tuned):
    tokenizer, asked = AutoTokenizer.from_pretrained(tuned[1]), [{"role": "user", "content": "the cat sees snow"}]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    new = load_theirs(tuned[1]).generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs["input_ids"].numel() :]
    assert tokenizer.decode(new) == ANSWER + "<|end|>" and tokenizer.eos_token != "<|end|>"
    for model in (tuned[0].path, tuned[1]):
        assert api.generate(model, chat=asked, temperature=0) == ANSWER


def test_the_streamed_pieces_are_the_text(tuned):
    scorer, pieces = api.load(tuned[0].path), []
    assert api.generate(scorer, chat="a heron", temperature=0, stream=pieces.append) == "".join(pieces) == ANSWER
    assert len(pieces) > 3
    for seed in range(10):  # at this temperature many bytes are no character
        pieces.clear()
        text = api.generate(scorer, "the", max_tokens=20, temperature=50, seed=seed, stream=pieces.append)
        assert text == "".join(pieces) == api.generate(scorer, "the", max_tokens=20, temperature=50, seed=seed)


def test_the_commands(tuned, tmp_path, capsys):
    def ostro(command, *arguments):
        with pytest.raises(SystemExit):
            main([command, str(tuned[0].path), *map(str, arguments)])
        return capsys.readouterr()

    file = tmp_path / "chat.json"
    file.write_text(json.dumps({"messages": [{"role": "user", "content": "a heron"}]}))
    assert ostro("generate", "--chat", "a heron", "--system", "my aunt", "--temperature", 0).out == ANSWER + "\n"
    assert json.loads(ostro("generate", "--messages", file, "--temperature", 0, "--json").out)["text"] == ANSWER
    assert ostro("generate", "--prompt", "the cat", "--max-tokens", 0).out == "the cat\n"
    assert "not both" in ostro("generate", "--chat", "a", "--prompt", "b").err
    assert "goes with a chat" in ostro("generate", "--system", "a").err
    file.write_text(json.dumps(CHATS[0]))
    assert "should end with a message for the assistant" in ostro("generate", "--messages", file).err
    assert f"<|end|>\n<|assistant|>\n⟦{ANSWER}<|end|>⟧\n" in ostro("batch", "--step", 1).out
