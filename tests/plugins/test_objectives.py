"""What objectives, the carry and update rules may do beyond the examples, and what is refused before launch."""

import logging

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from tests.chats import write_records
from tests.support import LLAMA, bits, documents

WEIGHTED = """
@extend.objective("weighted")
class Weighted(extend.Objective):
    fields = ("meta.weight",)

    def forward(self, model, batch):
        return model.cross_entropy(model.hidden(batch), batch.targets, batch.fields["meta.weight"])

    def count(self, batch):
        return batch.fields["meta.weight"][batch.scored].sum()
"""
DEEP = """
@extend.objective("deep")
class Deep(extend.Objective):
    def __init__(self, config):
        super().__init__()
        self.block, self.forgotten = extend.Block(config), nn.Linear(2, 2, bias=False)

    def forward(self, model, batch):
        hidden = model.hidden(batch)
        later = self.block(hidden + model.token_vectors(batch.targets), model.context(batch))
        return model.cross_entropy(hidden, batch.targets) + model.cross_entropy(later[:, :-1], batch.targets[:, 1:])

@extend.objective("plain")
class Plain(extend.Objective):
    pass
"""
OWN_ATTENTION = """
@extend.attention("own")
class Own(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.qkv, self.attend = nn.Linear(config.width, 3 * config.width), extend.Attend(config)

    def forward(self, x, context):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).unbind(2)
        q, k = (extend.rotate(each, *context.rotation) for each in (q, k))
        return self.attend(q, k, v, context.mask).flatten(2)

@extend.mlp("smeared")
class Smeared(extend.MLP):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))
"""


def test_numbers_from_each_record_weigh_its_targets(train, plugin, tmp_path):
    records = [{"text": text, "meta": {"weight": 3 * ("cat" in text[:8])}} for text in documents(100)]
    settings = plugin(WEIGHTED) | {
        "train.objective": "weighted",
        "data.train": str(write_records(tmp_path / "a.jsonl", records)),
    }
    run = train("run", settings, stop_at=1)
    batches = run.batches()
    windows = batches.sequences(1)
    batch = batches.read(windows)
    weights = torch.zeros(10, 17)
    for row, window in zip(weights, windows):
        for _, record, places, _ in batches.excerpts(window):
            row[places] = records[record - 1]["meta"]["weight"]
    logits = api.load(run.path, step=0).model(torch.tensor(batch.inputs))
    losses, weights = F.cross_entropy(logits.mT, torch.tensor(batch.targets), reduction="none"), weights[:, 1:]
    line = run.metrics.last()
    assert line["objective"] == pytest.approx(((losses * weights).sum() / weights.sum()).item(), abs=1e-5)
    assert abs(line["objective"] - line["loss"]) > 1e-3
    write_records(tmp_path / "a.jsonl", [*records, {"text": "snow", "meta": {}}])
    with pytest.raises(api.InputError, match=r"record 101: the objective needs a number in 'meta.weight'"):
        train("lacking", settings)


def test_the_base_objective_has_the_defaults_bits_and_a_forgotten_parameter_is_named(train, plugin, caplog):
    fingerprints = lambda run: [line["fingerprint"] for line in bits(run)]  # noqa: E731
    with caplog.at_level(logging.WARNING, "ostro"):
        assert fingerprints(train("plain", plugin(DEEP) | {"train.objective": "plain"})) == fingerprints(
            train("default")
        )
        assert not caplog.messages
        deep = train("deep", plugin(DEEP) | {"train.objective": "deep"})
    assert [each.partition(",")[0] for each in caplog.messages] == [
        "No gradient has reached objective.forgotten.weight in 4 step(s)"
    ]
    with pytest.raises(api.InputError, match=r"this objective has others. Use model.from"):
        train("fork", {"fork.from": str(deep.path), "fork.step": 0, "train.objective": None})
    assert bits(train("tuned", {"model": {"from": str(deep.path)}}, stop_at=1))


@pytest.mark.parametrize(
    ("code", "settings", "words"),
    [
        (
            "def forward(self, x, context): return x + context.ids.roll(-1, 1)[..., None]",
            {"model.embedding": "it"},
            "later tokens",
        ),
        (
            "def forward(self, x, context): return x[:, :, None].repeat(1, 1, 2, 1)[:, :1]",
            {"model.embedding": "it"},
            "shaped",
        ),
        (
            "def forward(self, x, context): context.carry['a'] = x.mean(); return x",
            {"model.head": "it"},
            r"tensor \[B, T",
        ),
        (
            "def forward(self, x, context): context.carry['a'] = x.flip(1); return x",
            {"model.embedding": "it"},
            "later tokens",
        ),
    ],
)
def test_a_layer_that_would_leak_or_not_fit_is_refused(train, plugin, code, settings, words):
    kind = next(iter(settings)).removeprefix("model.")
    with pytest.raises(api.InputError, match=words):
        train("run", plugin(f"@extend.{kind}('it')\nclass It(nn.Module):\n    {code}") | settings)


def test_an_update_that_depends_on_the_shards_is_refused(train, plugin):
    rule = "@extend.update('normed')\ndef normed(u): return u.weight - u.lr * u.direction / u.direction.norm()"
    with pytest.raises(api.InputError, match="another result on a shard"):
        train("run", plugin(rule) | {"optim.update": "normed"})


@pytest.mark.parametrize(("part", "caches"), [({"model.attention": "own"}, True), ({"model.mlp": "smeared"}, False)])
def test_attention_on_attend_samples_with_a_cache_and_other_mixing_without(train, plugin, part, caches):
    model, lengths = (
        api.load(train("run", LLAMA | plugin(OWN_ATTENTION) | part | {"data.seq_len": 32}, stop_at=1).path),
        [],
    )
    model.model.embedding.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    for prompt, samples in zip(["the cat sees", "a"], api.sample(model, ["the cat sees", "a"], 2, 9)):
        ids = model.tokenizer.encode(prompt)
        for sample in samples:
            logits = model.model.forward(torch.tensor([ids + sample.tokens]))[0, len(ids) - 1 : -1]
            expected = logits.log_softmax(1)[range(len(sample.tokens)), sample.tokens]
            assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-5)
    assert (lengths[-12:-4] == [1] * 8) == caches


def test_a_task_that_is_written_later_scores_an_older_run(trained, plugin):
    (file,) = plugin("@extend.task('width')\ndef width(scorer): return {'width': scorer.model.config.width}")["plugins"]
    assert api.evaluate(trained.path, "width", plugins=[file], nproc=1)["width"] == 16
    assert api.evaluate(api.load(trained.path), "width", plugins=[file])["width"] == 16
