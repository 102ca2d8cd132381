"""Against transformers and torch alone."""

import pytest
import torch
import torch.nn.functional as F

from ostro import api
from ostro.config.data import IGNORED
from ostro.specs import spec_of
from tests.automodel.recipes import FAMILIES
from tests.chats import TEMPLATE, TOKENS, conversations, write_chats
from tests.ranks import World, open_trainer, train_on
from validation.plain_loop import load, own_loss, plain_steps
from validation.survey import PASSED, survey, text_only_types

LOSS, GRADIENT = 1e-6, 1e-4  # relative
FLOOR = 1e-4  # of the whole gradient's norm; a smaller one is what is left of terms that cancel
IDS = torch.randint(301, (2, 16), generator=torch.Generator().manual_seed(0))


def first_weights(run, folder):
    api.export(run.path, folder, step=0, verify=False)
    return load(folder)


def gaps(run, reference, weight_decay):
    """For each step: in the loss, and in the worst parameter's gradient."""
    theirs = dict(reference.named_parameters())
    with open_trainer(run.recipe, run.batches(), World()) as trainer:
        trainer.begin(spec_of(run.recipe.model.architecture).initial_weights(run.recipe.seed))
        for line, (loss, norm) in zip(run.metrics, plain_steps(reference, run, weight_decay), strict=True):
            assert trainer.step().fingerprint == line["fingerprint"]
            pairs = [
                (each.gradient, theirs[trainer.model.stock_name(each.name)].grad) for each in trainer.layout.shards
            ]
            assert len(pairs) == len(theirs)
            worst = max(float((ours - other).norm() / max(other.norm(), FLOOR * norm)) for ours, other in pairs)
            yield abs((line["loss"] + line.get("aux_loss", 0)) / loss - 1), worst


@pytest.mark.parametrize("kind", FAMILIES)
def test_ten_steps_agree_with_a_plain_loop_and_the_export_gives_the_same_logits(run_of, kind, tmp_path):
    run = run_of(kind)
    found = list(gaps(run, first_weights(run, tmp_path / "first"), run.recipe.optim.weight_decay))
    losses, gradients = map(max, zip(*found))
    api.export(run.path, tmp_path / "last", verify=False)
    with torch.no_grad():
        ours, exported = api.load(run.path).model(IDS), load(tmp_path / "last")
        logits = float((ours - exported(IDS).logits).abs().max())
        untrained = float((ours - load(tmp_path / "first")(IDS).logits).abs().max())
    print(f"{kind}: loss {losses:.0e}, gradients {gradients:.0e}, logits {logits:.0e}")
    assert len(found) == 10 and losses < LOSS and gradients < GRADIENT
    assert logits < 1e-5 and untrained > 0.1
    assert type(exported).__name__ == run.recipe.model.stock.class_name


def test_a_plain_loop_with_another_auxiliary_loss_or_no_decay_disagrees(run_of, tmp_path):
    run = run_of("gpt_oss")
    assert any(gradient > GRADIENT for _, gradient in gaps(run, first_weights(run, tmp_path), weight_decay=0.0))
    reference = load(tmp_path)
    reference.router_aux_loss_coef /= 2
    loss, gradient = next(gaps(run, reference, run.recipe.optim.weight_decay))
    assert loss > 10 * LOSS and gradient > 10 * GRADIENT


@pytest.mark.parametrize(
    ("kind", "changes", "found"),
    [
        ("gemma2", {"final_logit_softcapping": 0.25}, {"chunked_loss": True, "logit_cap": 0.25}),
        ("cohere", {"logit_scale": 3.0}, {"chunked_loss": True, "logit_scale": 3.0}),
        ("phi", {}, {"chunked_loss": False}),  # whose head has a bias
    ],
)
def test_the_loss_is_the_models_own_whatever_follows_its_head(recipe_of, tmp_path, kind, changes, found):
    run = train_on(1, recipe_of(kind, **changes), tmp_path / "run", {"train.steps": 2})
    assert run.recipe.model.stock.findings.plain().items() >= found.items()
    reference = first_weights(run, tmp_path / "first")
    for line, (loss, norm) in zip(run.metrics, plain_steps(reference, run, 0.1), strict=True):
        assert line["loss"] == pytest.approx(loss, rel=LOSS) and line["grad_norm"] == pytest.approx(norm, rel=GRADIENT)


@pytest.mark.parametrize("data", ["masked text", "conversations"])
def test_documents_get_the_loss_that_they_would_alone(recipe_of, tmp_path, data):
    settings = {"data.mask_documents": True}
    if data == "conversations":
        chats = write_chats(tmp_path / "chats.jsonl", [each for each in conversations(40) if len(each) == 2])
        settings = {"data.train": str(chats), "tokenizer.add_tokens": TOKENS, "tokenizer.chat_template": TEMPLATE}
    recipe = recipe_of("phi3", max_position_embeddings=128, initializer_range=0.1)
    run = train_on(1, recipe, tmp_path / "run", settings | {"train.steps": 1, "data.seq_len": 128})
    reference, batch = first_weights(run, tmp_path / "first"), run.batches().read(run.batches().sequences(1))
    inputs, targets, starts = map(torch.from_numpy, (batch.inputs, batch.targets, batch.starts))
    starts[:, 0] = True
    cuts = starts.flatten().nonzero()[1:, 0]
    documents = zip(inputs.flatten().tensor_split(cuts), targets.flatten().tensor_split(cuts))
    with torch.no_grad():
        alone = [F.cross_entropy(reference(ids[None]).logits[0], wanted, reduction="sum") for ids, wanted in documents]
        together = own_loss(reference, inputs, targets)
    (line,) = run.metrics
    assert line["loss"] == pytest.approx(float(sum(alone) / (targets != IGNORED).sum()), rel=LOSS)
    assert line["loss"] != pytest.approx(float(together), rel=100 * LOSS)


@pytest.mark.parametrize("kind", FAMILIES)
def test_generation_is_transformers_own(run_of, kind, tmp_path):
    run = run_of(kind)
    assert run.recipe.model.stock.findings.cache
    api.export(run.path, tmp_path, verify=False)
    ids = torch.tensor([run.tokenizer.encode("my aunt paints")])
    theirs = load(tmp_path).generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
    ours = api.generate(run.path, "my aunt paints", max_tokens=8, temperature=0)
    assert ours and ours == run.tokenizer.decode([each for each in theirs if each != run.tokenizer.eos_id])


@pytest.mark.slow
def test_a_share_of_the_survey(tmp_path):
    outcomes = survey(text_only_types()[::8], tmp_path)
    assert [outcome for outcome in outcomes.values() if not outcome.startswith((PASSED, "refused"))] == []
    assert list(outcomes.values()).count(PASSED) > len(outcomes) / 2


@pytest.mark.slow
def test_classes_with_a_padding_id_or_an_unusual_router_bias_train(tmp_path):
    kinds = ["roberta", "longcat_flash", "laguna"]
    assert survey(kinds, tmp_path) == dict.fromkeys(kinds, PASSED)
