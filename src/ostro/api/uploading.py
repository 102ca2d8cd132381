"""An export whose target is a URL."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ostro.data.companions import CARD, NOTICES, is_export
from ostro.errors import InputError, OstroError
from ostro.hf.card import carried_notices
from ostro.hf.writing import LOADED_FILES
from ostro.runs.store import Store

log = logging.getLogger("ostro")
CONFIG = "config.json"  # removed first and uploaded last: without it nothing takes the folder for a model


@contextmanager
def uploaded_to(url: str, several: bool) -> Iterator[Path]:
    """Yield a local folder to write an export in, or `several` under. Each replaces an earlier export."""
    store = Store(url)
    with tempfile.TemporaryDirectory(prefix="ostro-") as scratch:
        folder = Path(scratch, "export")
        if not several:
            _earlier_files(store, Path(scratch))  # so that a refusal comes before the work
        elif CONFIG in store.files(depth=1):
            raise InputError(f"{url} is the export of one model, which would stay. Choose another URL.")
        try:
            yield folder
        except OstroError as error:
            if str(folder) not in str(error):
                raise
            words = str(error).replace(" is written", " is made").replace(str(folder), f"the export for {store.url}")
            raise type(error)(f"Nothing is uploaded: {words}") from None
        for each in sorted(folder.glob("step-*")) if several else [folder]:
            _upload(each, Store(f"{store.url}/{each.name}") if several else store, Path(scratch))


def _earlier_files(store: Store, scratch: Path) -> list[str]:
    """Those of an earlier export. As in a local folder, a user's own are not among them."""
    if not (names := store.files()):
        return []
    if CARD in names:
        store.download(CARD, scratch / CARD)
    if CARD not in names or not is_export(scratch):
        raise InputError(f"{store.url} holds files that are no export of Ostro's, such as {names[0]}. Choose another.")
    notices = [name for name in carried_notices((scratch / CARD).read_text("utf-8", "replace")) if name in NOTICES]
    patterns = [f"/{pattern}" for pattern in (*LOADED_FILES, CONFIG, *notices)]
    return [name for name in names if any(map(PurePosixPath("/", name).match, patterns))]


def _upload(folder: Path, store: Store, scratch: Path) -> None:
    """The card goes first, so that an upload that was cut short is known for Ostro's own."""
    earlier = _earlier_files(store, scratch)
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    log.info("Uploading to %s.", store.url)
    for name in earlier:
        if name == CONFIG or name not in names:
            store.delete(name)
    for name in sorted(names, key=lambda name: (name != CARD, name == CONFIG)):
        store.upload(folder / name, name)
