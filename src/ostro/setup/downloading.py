"""A local copy of a run, a checkpoint or a Hugging Face folder that is named by a URL."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ostro.data.storage import building, cache_home
from ostro.errors import InputError, Unavailable
from ostro.files import read_json, replacing, write_json
from ostro.progress import if_slow
from ostro.runs import record, remote, retention
from ostro.runs.checkpoint import WEIGHTS
from ostro.runs.folder import RunFolder
from ostro.runs.store import Store, StoreError
from ostro.urls import copy_name, hide

_NOT_NEEDED = (".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx", ".part")  # of a Hugging Face folder


def place_of(url: str) -> Path:
    """Return the path of a URL's local copy, whether or not it has been made."""
    root, step = _run_and_step(url)
    folder = cache_home() / "remote" / copy_name(root)
    return folder if step is None else folder / remote.name_of(step)


def download_model(url: str, step: int | None = None, slot: str | None = WEIGHTS, every_step: bool = False) -> Path:
    """Download a Hugging Face folder, or a run's records and one slot of `step` or the newest intact checkpoint."""
    root, named = _run_and_step(url)
    with _opened(root) as store:
        names = store.files(depth=1)
        if record.NAME in names:
            _download_run(store, RunFolder(place_of(root)), step if named is None else named, slot, every_step)
        elif "config.json" in names and named is None:
            _download_folder(store, place_of(root))
        else:
            raise InputError(f"{root} is neither a run nor a Hugging Face model: it has no run.json or config.json.")
    return place_of(url)


def download_up_to(url: str, last: int, count: int) -> None:
    """Leave the weights of a run's `count` checkpoints up to a step as the newest of its copy."""
    with _opened(root := _run_and_step(url)[0]) as store:
        run = RunFolder(place_of(root))
        steps = [step for step in remote.whole_steps(store) if step <= last][-count:]
        remote.download_checkpoints(store, run, steps, WEIGHTS)
        for checkpoint in run.checkpoints.all():  # from an earlier download, and since pruned or rolled back
            if checkpoint.step < last and checkpoint.step not in steps:
                retention.delete(checkpoint)


def fetch_origin(key: str, section: dict[str, Any], run_dir: Path) -> Path:
    """Return a local copy of `fork.from` or `model.from`. A run that has begun keeps the path, with no download."""
    url, step, run = section["from"], str(section.get("step")), RunFolder(run_dir)
    root, named = _run_and_step(url)
    if run.checkpoints.all():
        earlier = run.recipe.plain()[key] or {}
        copy = Path(earlier.get("from") or "")
        is_same_step = named is None or named == earlier.get("step") or copy.match(remote.name_of(named))
        if place_of(root).name in copy.parts and is_same_step:
            return copy
    return download_model(url, int(step) if step.isdigit() else None, None if key == "fork" else WEIGHTS)


@contextmanager
def _opened(url: str) -> Iterator[Store]:
    place = place_of(url)
    try:
        with building(place.parent, place.name), if_slow(f"Downloading {url} to {place}."):
            yield Store(url)
    except StoreError as error:
        raise Unavailable(str(error)) from None


def _download_run(store: Store, run: RunFolder, step: int | None, slot: str | None, every_step: bool) -> None:
    steps = remote.whole_steps(store)
    if step is not None and step not in steps:
        raise InputError(f"{store.url} has no checkpoint at step {step}. It has: {', '.join(map(str, steps[-12:]))}.")
    with remote.downloaded_records(store, run):
        for checkpoint in run.checkpoints.all():  # from an earlier download, and perhaps of steps that were rolled back
            is_gone = checkpoint.step not in steps and step is None
            if is_gone and (every_step or checkpoint.step > max(steps, default=-1)):
                retention.delete(checkpoint)
    for wanted in reversed(steps) if step is None else [step]:
        remote.download_checkpoints(store, run, [wanted], slot)
        checkpoint = run.checkpoints.at(wanted)
        if not (every_step or checkpoint.damage(slot=slot) or (slot is None and checkpoint.weights_only)):
            return


def _download_folder(store: Store, folder: Path) -> None:
    """Download a Hugging Face folder. A file is fetched again when the store says that it has changed."""
    memo = folder.with_name(f"{folder.name}.json")
    known = read_json(memo) if memo.exists() else {}
    versions = {name: store.version(name) for name in store.files(depth=2) if not name.endswith(_NOT_NEEDED)}
    versions = {name: version for name, version in versions.items() if not name.startswith((".", "step-"))}
    for name in known.keys() - versions.keys():
        (folder / name).unlink(missing_ok=True)
    for name, version in versions.items():
        if known.get(name) != version or not (folder / name).exists():
            with replacing(folder / name) as scratch:
                store.download(name, scratch)
    write_json(memo, versions)


def _run_and_step(url: str) -> tuple[str, int | None]:
    """Split a URL into the run's URL and, if it is a checkpoint's, the step."""
    url = hide(url)
    match = re.fullmatch(r"(.*)/checkpoints/step-(\d+)", url.rstrip("/"))
    return (match[1], int(match[2])) if match else (url.rstrip("/"), None)
