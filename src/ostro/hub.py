"""Finds a model's or a tokenizer's files in a local folder or on the Hugging Face hub."""

import re
from pathlib import Path

from ostro.errors import InputError, Unavailable
from ostro.progress import if_slow

_COMMIT = "[0-9a-f]{40}"


def is_hub_id(name: str) -> bool:
    """Return whether a name is a hub id. What exists here, or lies in a folder that does, is a path."""
    if Path(name).expanduser().exists() or name.endswith(".json"):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", name)) and not Path(name.partition("/")[0]).is_dir()


def pin(name: str, what: str, earlier: str | None = None) -> str:
    """Pin a hub id to the commit that it stands for: `owner/name@COMMIT` or `owner/name@branch@COMMIT`.

    If `earlier` is the same name, pinned or not, it is kept, and the hub is not asked.
    """
    if earlier and re.fullmatch(f"{re.escape(name)}(@{_COMMIT})?", earlier):
        return earlier
    if not is_hub_id(name) or re.search(f"@{_COMMIT}$", name):
        return name
    # The cache names a snapshot's folder after its commit, which also works offline.
    return f"{name}@{fetch(name, ['config.json', 'tokenizer.json'], what).name}"


def on_disk(name: str, file: str) -> Path | None:
    """Return the path `name`, or the cached folder of a hub id that has `file`. The hub is never asked."""
    if not is_hub_id(name):
        return Path(name) if Path(name).exists() else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = _split(name)
    found = try_to_load_from_cache(repository, file, revision=revision)
    return Path(found).parent if isinstance(found, str) else None


def is_outage(error: BaseException | None) -> bool:
    """Tell whether an error of the hub's libraries comes from a server that is away or busy, and has not said no."""
    if error is None:
        return False
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return status >= 500 or status in (408, 429)
    is_transport = type(error).__module__.startswith(("httpx", "httpcore", "requests", "urllib3"))
    return is_transport or isinstance(error, ConnectionError | TimeoutError) or is_outage(error.__cause__)


def _split(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return repository, re.sub(f".*@({_COMMIT})$", r"\1", revision) or None


def fetch(name: str, patterns: list[str], what: str) -> Path:
    """Return the folder `name`, or a download of the matching files of the hub's `owner/name@revision`."""
    local = Path(name).expanduser()
    if local.is_dir():
        return local
    if not is_hub_id(name):
        raise InputError(
            f"There is no {what} at {name}: it is not a folder, nor a hub id like owner/name. Check the path."
        )
    from huggingface_hub import snapshot_download, utils

    repository, revision = _split(name)
    had_bars = not utils.are_progress_bars_disabled()  # which it draws even for files that it has already
    try:
        if had_bars:
            utils.disable_progress_bars()
        with if_slow(f"Downloading the {what} {name}."):
            return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub's errors have no common base across its versions
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise (Unavailable if is_outage(error) else InputError)(
            f"There is no {what} at the path {name}, and the hub did not provide one ({reason}). "
            "Check the name; a gated model also needs `hf auth login`."
        ) from None
    finally:
        if had_bars:
            utils.enable_progress_bars()
