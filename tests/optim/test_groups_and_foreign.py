"""Parameter groups, and optimizers that are not Ostro's."""

import pytest
import torch

from ostro import api
from ostro.api import InputError, load_recipe
from ostro.config.recipe import OptimSection, ResolvedOptim
from ostro.optim.schedules import learning_rate
from tests.plugins.test_modules import train_each
from tests.ranks import on_ranks
from tests.support import RunFolder, bits

OPTIMIZERS = """
for name in ("AdamW", "Adafactor", "SGD", "NAdam", "ASGD", "LBFGS", "Muon"):
    extend.optimizer(name)(getattr(torch.optim, name))

@extend.optimizer("coupled")
class Coupled(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        pairs = [(group["lr"], p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = torch.stack([p.grad.norm() for _, p in pairs]).norm()
        for lr, p in pairs:
            signs = self.state[p].setdefault("signs", torch.zeros_like(p, dtype=torch.int16))
            signs += p.grad.sign().short()
            p -= lr * (10 * p.grad / norm + (signs >> 1) / self.count)

@extend.optimizer("noisy")
class Noisy(torch.optim.SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad += torch.randn_like(p)
        super().step()

@extend.optimizer("lookahead")
class Lookahead(torch.optim.SGD):
    def __init__(self, params, lr, pull: float = 0.5, boost: float = 1.0):
        groups = [{"params": [p for p in params if p.ndim == n], "lr": lr * boost ** (n - 1)} for n in (1, 2)]
        super().__init__(groups)
        self.pull, self.slow, self.count = pull, {p: p.detach().clone() for p in params}, [0]

    @torch.no_grad()
    def step(self):
        super().step()
        self.count[0] += 1
        for p, slow in self.slow.items() if self.count[0] % 2 == 0 else ():
            p.copy_(slow.lerp_(p, self.pull))

@extend.optimizer("forgetful")
class Forgetful(torch.optim.SGD):
    def step(self):
        self.history = getattr(self, "history", set()) | {self.param_groups[0]["params"][0].sum().item()}
        self.param_groups[0]["lr"] /= len(self.history)
        super().step()
"""
GROUPS = [
    {"match": "embedding.*", "lr_factor": 3, "weight_decay": 0},
    {"match": "blocks.0", "frozen": True},
    {"match": "*.bias", "weight_decay": 2, "frozen": False},
]


def plain_loop(run, make, steps):
    model, batches = api.load(run.path, step=0).model, run.batches()
    groups = []
    for name, weight in model.named_parameters():
        decay = 2 if name.endswith(".bias") else 0.1 if weight.dim() > 1 and name.startswith("blocks") else 0
        if name.endswith(".bias") or not name.startswith("blocks.0."):
            groups.append({"params": [weight], "lr": 3e-3 * (3 if "embedding" in name else 1), "weight_decay": decay})
    optimizer = make(groups)
    for step in range(1, steps + 1):
        batch = batches.read(batches.sequences(step))
        model.zero_grad()
        logits = model(torch.tensor(batch.inputs)).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets).flatten()).backward()
        torch.nn.utils.clip_grad_norm_([group["params"][0] for group in groups], 1.0)
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def weights_of(run, step):
    return torch.nn.utils.parameters_to_vector(api.load(run.path, step=step).model.parameters())


@pytest.mark.parametrize("name", ["adamw", "Adafactor", "SGD"])
def test_groups_train_as_torchs_do(train, plugin, name):
    settings = {"optim": {"name": name, "schedule": "constant", "warmup_steps": 0}, "model.qkv_bias": False}
    settings |= plugin(OPTIMIZERS) | {"train.steps": 3}
    run = train("run", settings | {"optim.groups": GROUPS})
    make = getattr(torch.optim, name, lambda groups: torch.optim.AdamW(groups, betas=(0.9, 0.95)))
    theirs, moved = plain_loop(run, make, 3), (weights_of(run, 3) - weights_of(run, 0)).norm()
    assert (weights_of(run, 3) - theirs).norm() < 1e-3 * moved
    assert (weights_of(train("ungrouped", settings), 3) - theirs).norm() > 0.1 * moved


@pytest.mark.slow
def test_any_optimizer_keeps_its_bits_on_any_ranks_and_across_a_resume(train, plugin, tiny, tmp_path):
    base = plugin(OPTIMIZERS) | {"train.steps": 4, "optim.groups": GROUPS[:1], "parallel.shard": "full"}
    runs = {name: base | {"optim.name": name} for name in ("NAdam", "ASGD", "coupled", "noisy", "lookahead")}
    runs |= {name: base | {"optim.name": name, "optim.groups": GROUPS} for name in ("adamw", "muon", "Adafactor")}
    for name, settings in runs.items():
        train(name, settings, stop_at=2)
    on_ranks(3, train_each, tiny, tmp_path, runs)
    alone = {name: bits(train(f"{name}-alone", settings)) for name, settings in runs.items()}
    assert {name: bits(RunFolder(tmp_path / name)) for name in runs} == alone
    assert len({lines[-1]["fingerprint"] for lines in alone.values()}) == len(runs)
    first, last = (api.load(tmp_path / "muon", step=step).model.blocks for step in (0, 4))
    assert [torch.equal(a.mlp.up.weight, b.mlp.up.weight) for a, b in zip(first, last)] == [True, False]


def test_an_optimizers_own_rates_and_attributes_count(train, plugin):
    settings = plugin(OPTIMIZERS) | {"optim.name": "lookahead", "train.steps": 4}
    whole, parent = train("whole", settings), train("parent", settings, stop_at=3)
    runs = [
        train("boosted", settings | {"optim.options": {"boost": 2}}),
        train("fork", settings | {"fork.from": str(parent.path), "optim.options": {"pull": 0.1}}),
        train("parent", settings),
    ]
    assert [bits(run)[-1] == bits(whole)[-1] for run in runs] == [False, False, True]


def test_a_fork_takes_a_foreign_optimizers_state_and_its_own_options(train, plugin):
    settings = plugin(OPTIMIZERS) | {"optim.name": "SGD", "optim.options": {"momentum": 0.9}}
    whole, parent = train("whole", settings), train("parent", settings, stop_at=3)
    fork = settings | {"fork.from": str(parent.path)}
    assert bits(train("same", fork)) == bits(whole)[3:]
    for number, change in enumerate([{"optim.options": {"momentum": 0.5}}, {"optim.weight_decay": 1}]):
        assert bits(train(str(number), fork | change))[0]["fingerprint"] != bits(whole)[3]["fingerprint"]
    with pytest.raises(InputError, match="adamw cannot go on with the state of SGD"):
        train("other", {"fork.from": str(parent.path), "optim.name": "adamw"})


@pytest.mark.parametrize(
    ("optim", "words"),
    [
        ({"groups": [{"match": "embeding.*", "frozen": True}]}, r"embeding\.\* matches no parameter.*embedding\."),
        ({"groups": [{"match": "*", "frozen": True}]}, "nothing to train"),
        ({"groups": [{"match": "*"}]}, "should set"),
        ({"name": "LBFGS"}, "LBFGS cannot train this model.*closure"),
        ({"name": "Muon"}, "Muon cannot train this model.*2D"),
        ({"name": "forgetful"}, "does not go on after a resume"),
        ({"name": "SGD", "options": {"lr": 1}}, r"Set optim\.lr"),
        ({"name": "SGD", "options": {"momentun": 1}}, "Did you mean momentum"),
        ({"name": "AdamW", "betas": [0.5, 0.5]}, "under `options`"),
        ({"options": {"momentum": 1}}, "no effect"),
        ({"schedule": [[5, 1], [2, 0]]}, "rising order"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(train, plugin, tmp_path, optim, words):
    with pytest.raises(InputError, match=words):
        train("run", plugin(OPTIMIZERS) | {"optim": optim})
    assert not (tmp_path / "run").exists()


def test_another_optimizer_withdraws_the_keys_of_the_one_before():
    mine = {"extends": "gpt2-small", "plugins": ["ideas.py"], "optim": {"name": "lion", "options": {"a": 1}}}
    assert load_recipe(mine).optim.betas == OptimSection().betas
    assert [load_recipe(mine, [f"optim.name={name}"]).optim.options for name in ("lion", "adamw")] == [{"a": 1}, {}]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "1-sqrt", "decay_steps": 4, "final_lr_fraction": 0}, [0.5, 1, 0.5, 0.292893, 0.133975, 0]),
        ({"schedule": [[2, 1], [4, 0.5], [5, 0.8]]}, [0.5, 1, 0.75, 0.5, 0.8, 0.8]),
    ],
)
def test_schedules(settings, expected):
    optim = ResolvedOptim(lr=1, warmup_steps=2, **settings)
    assert [learning_rate(optim, 6, step) for step in range(1, 7)] == pytest.approx(expected, abs=1e-6)


def test_the_data_order_has_a_seed_of_its_own(train):
    runs = [
        train(str(n), seeds, stop_at=1) for n, seeds in enumerate([{}, {"data.seed": 1}, {"seed": 1, "data.seed": 0}])
    ]
    tokens = [run.metrics.last()["tokens_checksum"] for run in runs]
    weights = [run.checkpoints.at(0).manifest["fingerprint"] for run in runs]
    assert tokens[0] == tokens[2] != tokens[1] and weights[0] == weights[1] != weights[2]
