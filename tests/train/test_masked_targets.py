"""A step's targets are counted from its tokens, whatever masks them."""

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.config.data import IGNORED
from ostro.data.batches import TrainingBatches
from tests.support import events

PACKED = {"data.pack": "documents", "data.seq_len": 48, "probes.every": 1}
MIXTURE = {"model.preset": "olmoe-1b-7b", "model.experts": 4, "model.experts_per_token": 2, "model.expert_width": 16}


@pytest.fixture
def masking(monkeypatch):
    """Takes the targets of some steps' first rows out of the loss."""
    read = TrainingBatches.read

    def mask(steps, rows):
        def masked(self, windows):
            batch, hidden = read(self, windows), [each for step in steps for each in self.sequences(step)[:rows]]
            batch.targets[[window in hidden for window in windows]] = IGNORED
            return batch

        monkeypatch.setattr(TrainingBatches, "read", masked)

    return mask


def test_micro_batches_without_targets_add_nothing(train, masking):
    masking([1], rows=5)
    run = train(overrides=PACKED | {"train.steps": 1})
    batch, model = run.batches().read(run.batches().sequences(1)), api.load(run.path, step=0).model
    loss = F.cross_entropy(
        model(torch.tensor(batch.inputs), torch.tensor(batch.starts)).mT, torch.tensor(batch.targets)
    )
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    (line,) = run.metrics
    assert line["targets"] == (batch.targets != IGNORED).sum() < 5 * 48
    assert [line["loss"], line["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-5)


@pytest.mark.parametrize("model", [{}, MIXTURE | {"model.kv_heads": 2}], ids=["dense", "mixture"])
def test_a_step_without_targets_is_skipped_and_has_no_nan(train, masking, model):
    masking([2], rows=10)
    run = train(overrides=PACKED | model | {"train.steps": 3})
    first, empty, third = run.metrics
    assert (empty["targets"], empty["loss"], empty["grad_norm"], empty["skipped"]) == (0, 0, 0, "no targets")
    assert first["fingerprint"] == empty["fingerprint"] != third["fingerprint"] and not events(run, "rollback")
