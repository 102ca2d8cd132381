"""Every feature with every other: each pair keeps the promise, or is refused before launch with the reason."""

import pytest

from ostro import api
from ostro.api import InputError
from tests.combinations.covering import all_pairs, completed, covering, pairs_of
from tests.combinations.features import COSTLY, FEATURES, REFUSED
from tests.combinations.trial import Trial
from tests.support import RunFolder

RUNS, IMPOSSIBLE = covering(FEATURES, REFUSED, COSTLY)
QUICK = [run for run in RUNS if COSTLY.isdisjoint(run) and "hybrid" not in run][:2]


def test_every_pair_is_in_a_run_or_is_refused():
    kept = set().union(*map(pairs_of, RUNS))
    assert set(IMPOSSIBLE) == set(all_pairs(FEATURES)) - kept == {frozenset(each) for each in REFUSED if len(each) == 2}


@pytest.mark.parametrize(
    "choices",
    [pytest.param(run, marks=[] if run in QUICK else [pytest.mark.slow]) for run in RUNS],
    ids=", ".join,
)
def test_a_combination_keeps_the_promise(tiny, tmp_path, choices):
    Trial(tiny, choices, tmp_path, {}).check()


def test_a_run_that_drifts_is_noticed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.combinations.trial.WATCHED", {"optim.eps": 1e-7})
    with pytest.raises(AssertionError):
        Trial(tiny, plainest([]), tmp_path, {}).check_resume()


def plainest(choices):
    """With the plain choice of every other kind, or else the first that does not make a second refusal."""
    others = REFUSED.keys() - {tuple(choices)}
    return completed(choices, FEATURES, others, first) or completed(choices, FEATURES, [], first)


def first(_, kind):
    return kind


@pytest.mark.parametrize("line", REFUSED, ids=", ".join)
def test_what_cannot_work_is_refused_before_launch(tiny, tmp_path, line):
    trial = Trial(tiny, plainest(list(line)), tmp_path, {})
    with pytest.raises(InputError) as refusal:
        api.train(*trial.recipe_of("run"), nproc=trial.ranks)
    assert REFUSED[line] in str(refusal.value)
    assert not RunFolder(tmp_path / "run").checkpoints.all()
