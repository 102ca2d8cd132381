import shutil

import pytest

from ostro import api
from ostro.api import InputError
from tests.support import bits


def test_another_runs_checkpoint_is_not_resumed_forked_or_exported(train, tmp_path):
    run, other = train(stop_at=2), train("other", {"seed": 1}, stop_at=2)
    before, path = bits(run), run.checkpoints.at(2).path
    path.rename(tmp_path / "own")
    shutil.copytree(other.checkpoints.at(2).path, path)
    for use in (
        train,
        lambda: train("fork", {"fork.from": str(run.path)}),
        lambda: api.export(run.path, tmp_path / "export", verify=False),
    ):
        with pytest.raises(InputError, match=r"step-00000002 has the fingerprint .* another run's"):
            use()
    assert bits(run) == before and not (tmp_path / "export").exists()
    shutil.rmtree(path)
    (tmp_path / "own").rename(path)
    assert bits(train()) == bits(train("unbroken"))
