"""`trace` goes from a text to its steps. The references here go the other way, through every step."""

import json
import random
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from typer.testing import CliRunner

from ostro import api
from ostro.api import InputError
from ostro.cli.main import app
from ostro.config.data import IGNORED
from ostro.data import fork_order
from ostro.tools import trace
from ostro.tools.trace import search
from tests.data.test_cache import write_megatron
from tests.data.test_continuation import write_tokens
from tests.data.test_search import places_of
from tests.support import RunFolder, bits, documents, events, write_jsonl
from tests.train.test_guard import UNSTABLE

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
QUICK = {"eval": {"sample_tokens": 0, "max_tokens": 16}, "probes.every": 0}


def numbered(count, name, seed=0):
    return [f"{text[:70]} <{name}{n}>" for n, text in enumerate(documents(count, seed), 1)]


def write_files(folder, tokenizer, draw):
    """Five of text or tokens, and one of conversations."""
    texts = [numbered(draw.randint(1, 6), name, draw.randrange(999)) for name in "abcdef"]
    files = [write_jsonl(folder / f"{name}.jsonl", each) for name, each in zip("abc", texts)]
    files.append(write_tokens(folder / "d.bin", [t for each in tokenizer.encode_batch(texts[3]) for t in [0, *each]]))
    write_megatron(folder / "e", tokenizer.encode_batch(texts[4]), "<u2")
    turns = [(("user", text[:9]), ("assistant", text[-14:])) for text in ["<f0> and so on", *texts[5]]]
    chats = [[{"role": role, "content": content} for role, content in each] for each in turns]
    return files, str(folder / "e"), str(write_jsonl(folder / "f.jsonl", chats, "messages")), texts


def some_data(files, megatron, chat, folder, draw, first_step):
    chosen, count = draw.sample(files, draw.randint(2, 4)), draw.randint(1, 2)
    for index, file in enumerate(chosen):
        (folder / str(index % count)).mkdir(parents=True, exist_ok=True)
        (folder / str(index % count) / f"{index}{file.suffix}").write_bytes(file.read_bytes())
    paths = [str(folder / str(index)) for index in range(count)] + draw.sample([megatron, chat], draw.randint(0, 2))
    weights = [[[draw.choice([1, 2.5]), first_step + 3], [draw.choice([0, 1, 1, 4]), 99]] for _ in paths[1:]]
    return [{"path": path, "weight": weight} for path, weight in zip(paths, [0.7, *weights])]


def line_of_forks(train, tokenizer, folder, draw):
    """Each run, with the steps of it that lead to the last one's weights."""
    *files, texts = write_files(folder, tokenizer, draw)
    fixed = QUICK | {"tokenizer.chat_template": TEMPLATE, "train.micro_batch_size": 1, "checkpoint.every": 4}
    fixed |= {"data.validation": [], "data.validation_fraction": draw.choice([0, 0.1]), "model.context": 64}
    runs, fork, data, first = [], {}, {}, 0
    for generation in range(3):
        if not data or draw.random() < 0.7:
            data["data.train"] = some_data(*files, folder / f"data-{generation}", draw, first)
        if len(data) == 1 or draw.random() < 0.3:
            data |= {"data.seed": draw.randrange(2), "data.seq_len": draw.choice([7, 16, 40, 40])}
            data["data.pack"] = "stream" if data["data.seq_len"] < 40 else draw.choice([None, "documents"])
        steps = {"train.steps": first + 8, "train.batch_size": draw.randint(1, 4)}
        steps["train.batch_ramp"] = [[draw.randint(1, 3), first + 2], [draw.randint(1, 5), first + 5]]
        run = train(f"run-{generation}", fixed | data | steps | fork | {"guard.skip_steps": [first + 3]})
        last = first + (8 if generation == 2 else draw.choice([4, 8]))
        runs.append((run, range(first + 1, last + 1)))
        fork, first = {"fork": {"from": str(run.path), "step": last}}, last
    return runs, [text for each in texts for text in each]


def whole_in_batches(runs, texts):
    return {
        (number, step, row, passage.file, passage.record)
        for run, steps in runs
        for step in steps
        for row, sequence in enumerate(api.batch(run.path, step).sequences, 1)
        for passage in sequence.documents
        for number, text in enumerate(texts)
        if text in passage.text.replace(run.tokenizer.eos, "\0")
    }


def occurrences(part, texts, tokenizer):
    """The text and the tokens of each, from what the tokenizer's own decoder makes of every token."""
    pieces = [tokenizer.decode([token], True) or "\0" for token in part.tokens.read(0, part.tokens.count).tolist()]
    owners = [place for place, piece in enumerate(pieces) for _ in piece]
    found = {
        (number, owners[at], owners[at + len(text) - 1] + 1)
        for number, text in enumerate(texts)
        for at in places_of(text, "".join(pieces))
    }
    return [(n, range(start, stop)) for n, start, stop in found if part.record_at(start) == part.record_at(stop - 1)]


def parts_in_batches(runs, texts):
    """Every piece of every occurrence, with its count of tokens and of targets."""
    found, known = Counter(), {}
    for run, steps in runs:
        batches, skips = run.batches(), {line["step"]: line.get("skipped") for line in run.metrics}
        for step, row, window in ((n, *pair) for n in steps for pair in enumerate(batches.sequences(n), 1)):
            scored, passed = [False, *(batches.read([window]).targets[0] != IGNORED)], 0
            for span in window.spans:
                opening = passed
                for part, held in batches.stream_of(window).stretches(*span):
                    if part.tokens not in known:
                        known[part.tokens] = occurrences(part, texts, run.tokenizer)
                    for number, tokens in known[part.tokens]:
                        places = [passed + place - held.start for place in tokens if place in held]
                        is_all = len(places) == sum(place in part.span for place in tokens)
                        if places and (places != [opening] or is_all):
                            where = (number, step, row, part.origin, part.record_at(tokens.start), str(run.path))
                            counts = len(places), sum(scored[place] for place in places), len(places) == len(tokens)
                            found[*where, *counts, skips[step]] += 1
                    passed += len(held)
    return found


def as_rows(result):
    keys = ("item", "step", "sequence", "file", "record", "run", "tokens", "targets", "whole", "skipped")
    return Counter(tuple(getattr(match, key) for key in keys) for match in result.matches)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 20))])
def test_it_equals_a_search_through_every_step(train, tokenizer, tmp_path, monkeypatch, seed):
    """Over mixtures, ramps, epochs, packing and conversations, down forks that add, move and drop files."""
    monkeypatch.setattr(fork_order, "MIN_BLOCK_SIZE", 5)
    monkeypatch.setattr(search, "CHUNK", 32)
    draw = random.Random(seed)
    runs, written = line_of_forks(train, tokenizer, tmp_path, draw)
    parts = [text[draw.randrange(len(text) - 2) :][: draw.choice([2, 5, 12, 30, 80])] for text in written]
    texts = [*(text for text in parts if text.isascii() and text.strip()), ">", "r: ", "not there"]
    result = api.trace(runs[-1][0].path, texts, limit=10**6)
    assert result.complete and as_rows(result) == parts_in_batches(runs, texts)
    wholes = {(m.item, m.step, m.sequence, m.file, m.record) for m in result.matches if m.whole}
    assert wholes == whole_in_batches(runs, texts) != {(item, step + 1, *rest) for item, step, *rest in wholes}
    assert len({match.run for match in result.matches}) == 3 and any(match.skipped for match in result.matches)
    for number in draw.sample(range(len(texts)), 2):
        own = [replace(match, item=0) for match in result.matches if match.item == number]
        alone = api.trace(runs[-1][0].path, texts[number], limit=2)
        assert [(m.step, m.sequence) for m in alone.matches] == [(m.step, m.sequence) for m in own[:2]]
        trained = [match for match in own if not match.skipped]
        assert alone.items[0].matches == len(own) and set(alone.matches) <= set(own)
        assert alone.items[0].first_step == next((match.step for match in trained), None)
        assert alone.items[0].first_whole_step == next((match.step for match in trained if match.whole), None)


@pytest.fixture(scope="module")
def parent(tiny, tmp_path_factory):
    """Just over an epoch, in which each document ends with its number."""
    folder = tmp_path_factory.mktemp("traced")
    data = tiny["data"] | {"train": str(write_jsonl(folder / "web.jsonl", numbered(60, "n"))), "seq_len": 24}
    recipe = tiny | {"data": data, "train": {"steps": 12, "batch_size": 6, "micro_batch_size": 2}}
    return RunFolder(
        api.train(
            recipe, QUICK | {"run_dir": str(folder / "run"), "checkpoint": {"every": 2, "keep": 9}}, nproc=1
        ).run_dir
    )


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    return result.exit_code, result.stdout


def test_a_benchmark_is_reported_item_by_item(parent, tmp_path):
    items = [numbered(60, "n")[8], "in no document", " <n31>\n"]
    benchmark = write_jsonl(tmp_path / "test.jsonl", items, "question")
    status, text = command("trace", parent.path, "--file", benchmark, "--field", "question", "--json")
    result = json.loads(text)
    firsts = [api.trace(parent.path, item.strip()).items[0].first_step for item in items]
    assert [(item["record"], item["first_step"]) for item in result["items"]] == list(enumerate(firsts, 1))
    assert not status and [step is None for step in firsts] == [False, True, False]
    assert [each["record"] for each in result["documents"]] == [9, 31]
    (tmp_path / "test.txt").write_text("\r\n".join(items))
    assert "2 of 3 items were trained on" in command("trace", parent.path, "--file", tmp_path / "test.txt")[1]
    for text, options, words in [
        (None, {}, "either"),
        (" ", {}, "blank"),
        ("\udcff", {}, "Unicode"),
        ("a", {"field": "text"}, "leave it out"),
        (None, {"file": benchmark, "field": "answer"}, "no field 'answer'"),
        (None, {"file": tmp_path / "test.txt", "field": "a"}, "plain text"),
    ]:
        with pytest.raises(InputError, match=words):
            api.trace(parent.path, text, **options)


def test_matches_that_cannot_be_excluded_are_noted(train, tokenizer, tmp_path):
    file = write_tokens(tmp_path / "ids.bin", [0, *tokenizer.encode("the cat sees")] * 20)
    result = api.trace(train(overrides=QUICK | {"data.train": str(file), "train.steps": 1}).path, "cat")
    assert result.matches and not result.exclude and "no table of documents" in result.notes[0]


def test_steps_that_cannot_be_searched_are_a_failure(train, tmp_path):
    old = write_jsonl(tmp_path / "old.jsonl", numbered(3, "n"))
    first = train("first", QUICK | {"data.train": str(old), "train.steps": 2})
    fork = train("fork", QUICK | {"fork.from": str(first.path), "train.steps": 3})
    assert command("trace", fork.path, "--text", "<n2>")[0] == 0
    write_jsonl(old, numbered(3, "m"))
    status, text = command("trace", fork.path, "--text", "<n2>")
    assert status == 1 and "Steps 1 to 2" in text and "has changed" in text
    shutil.rmtree(first.path)
    status, text = command("trace", fork.path, "--text", "<n2>")
    assert status == 1 and "moved, removed or replaced" in text


@pytest.mark.slow
def test_a_fork_trained_on_steps_that_its_parent_later_passed_over(train):
    settings = UNSTABLE | {"train.micro_batch_size": 10}
    plan = events(train("whole", settings), "rollback")[0]["rollback"]
    step = plan["passed_from"]
    parent = train("parent", settings, stop_at=step)
    fork = train("fork", settings | {"fork.from": str(parent.path)}, stop_at=step + 1)
    train("parent", settings)
    reasons = [{m.skipped for m in api.trace(run.path, "the cat").matches if m.step == step} for run in (parent, fork)]
    assert reasons == [{"passed over after a rollback"}, {None}]


def test_a_journal_is_searched_by_step(tmp_path):
    journal, steps = RunFolder(tmp_path).metrics, [1, 2, 3, 5, 8, 9, 10, 200]
    journal.append(*({"step": step, "loss": "x" * (step % 7) * 40} for step in steps))
    journal.path.write_bytes(journal.path.read_bytes().replace(b'"step": 8', b'"step": 7') + b'\n{"step": 201, "lo')
    assert [step for step in range(203) if journal.at(step)] == [step for step in steps if step != 8]


def fork_of(parent, folder, overrides):
    settings = {"run_dir": str(folder), "fork": {"from": str(parent.path), "step": 2}} | overrides
    return RunFolder(api.train(parent.recipe.plain(), settings, nproc=1).run_dir)


def test_an_excluded_document_is_the_only_difference(parent, tmp_path):
    traced = api.trace(parent.path, [f"<n{n}>" for n in range(1, 61)])
    record = next(n for n, item in enumerate(traced.items, 1) if item.first_step == 7)
    found = api.trace(parent.path, numbered(60, "n")[record - 1])
    override = shlex.split(list(trace.describe(found))[-1])[-1]
    excluded = api.load_recipe(parent.recipe.plain(), [override]).data.plain()["exclude"]
    fork = fork_of(parent, tmp_path / "fork", {"data.exclude": excluded, "checkpoint.every": 1, "checkpoint.keep": 99})
    ours, theirs, touched = fork.batches(), parent.batches(), []
    for step in range(3, 13):
        windows = theirs.sequences(step)
        batch, expected = ours.read(ours.sequences(step)), theirs.read(windows)
        for row, excerpt in ((row, each) for row, window in enumerate(windows) for each in theirs.excerpts(window)):
            if excerpt.record == record and excerpt.places.stop > 1:
                expected.targets[row, max(0, excerpt.places.start - 1) : excerpt.places.stop - 1] = IGNORED
                touched.append(step)
        assert (batch.inputs == expected.inputs).all() and (batch.targets == expected.targets).all()
    first = touched[0]
    assert first > 3 and bits(fork)[: first - 3] == bits(parent)[2 : first - 1]
    line, batch = fork.metrics.at(first), ours.read(ours.sequences(first))
    logits = api.load(fork.path, step=first - 1).model(torch.tensor(batch.inputs))
    assert line["loss"] == pytest.approx(F.cross_entropy(logits.mT, torch.tensor(batch.targets)).item(), rel=1e-5)
    assert line["loss"] != pytest.approx(parent.metrics.at(first)["loss"], rel=1e-5)
    link = fork.metadata.lineage[-1]
    assert link["same_data"] and link["changes"][0].startswith("data.exclude: none -> web.jsonl ")
    again = api.trace(fork.path, f"<n{record}>")
    assert again.matches and all(match.excluded and not match.targets for match in again.matches)
    assert again.items[0].first_step is None


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))])
def test_exclusions_hold_in_inherited_epochs_packed_documents_and_conversations(train, tokenizer, tmp_path, seed):
    draw = random.Random(seed)
    run, steps = line_of_forks(train, tokenizer, tmp_path, draw)[0][-1]
    passages = {step: [p for s in api.batch(run.path, step).sequences for p in s.documents] for step in steps}
    known = sorted({(each.file, each.record or "all") for step in steps for each in passages[step]})
    chosen = draw.sample(known, len(known) // 2)
    excluded = [{"file": file, "record": record} for file, record in chosen]
    other = api.train(run.recipe.plain(), {"run_dir": str(tmp_path / "other"), "data.exclude": excluded}, nproc=1)
    for step, line in zip(steps, RunFolder(other.run_dir).metrics, strict=True):
        expected = [
            (each.tokens, [False] * len(each.tokens) if (each.file, each.record or "all") in chosen else each.targets)
            for each in passages[step]
        ]
        assert [(p.tokens, p.targets) for s in api.batch(other, step).sequences for p in s.documents] == expected
        assert line["targets"] == sum(sum(targets) for _, targets in expected)


@pytest.mark.slow
def test_exclusions_keep_the_bits_on_other_ranks_and_when_the_data_moves(train, tmp_path):
    file = write_jsonl(tmp_path / "web.jsonl", numbered(20, "n"))
    settings = QUICK | {"data.train": str(file), "data.exclude": [{"file": str(file), "record": [2, 3, 11]}]}
    whole = train("whole", settings)
    train("parts", settings, ranks=2, stop_at=3)
    settings["data.train"] = str(file.rename(tmp_path / "moved.jsonl"))
    with pytest.raises(InputError, match=r"data\.exclude"):
        train("parts", settings | {"data.exclude": []})
    assert bits(train("parts", settings)) == bits(whole) != bits(train("all", settings | {"data.exclude": []}))


def test_a_wrong_exclusion_is_refused(tiny, tmp_path, caplog):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "web.jsonl", ["", *numbered(40, name)])
    write_tokens(tmp_path / "a" / "ids.bin", range(99))
    data = {"train": [str(tmp_path / name) for name in "ab"], "validation_fraction": 0.2, "seq_len": 16}

    def prepare(file, record):
        return api.prepare(tiny | {"data": data | {"exclude": [{"file": file, "record": record}]}})

    for file, record, words in [
        ("web.jsonl", 2, "could be any of"),
        ("c/web.jsonl", 2, "no training file's path ends so"),
        ("eb.jsonl", 2, "no training file's path ends so"),
        ("a/web.jsonl", [2, 42], "record 42 .* no document begins"),
        ("./a/web.jsonl", 1, "record 1 .* no document begins"),
        ("ids.bin", 1, "no table"),
        ("a/web.jsonl", None, "record"),
    ]:
        with pytest.raises(InputError, match=words):
            prepare(file, record)
    caplog.set_level("INFO", "ostro")
    prepare("b/web.jsonl", list(range(2, 42)))
    assert "in data.exclude are held out" in caplog.text
