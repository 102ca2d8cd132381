"""Finds a model's or a tokenizer's files in a local folder or on the Hugging Face hub."""

import re
from pathlib import Path

from ostro.errors import InputError
from ostro.progress import if_slow


def fetch(name: str, patterns: list[str], what: str) -> Path:
    """The folder `name`, or a download of the matching files of the hub's `owner/name@revision`."""
    local = Path(name).expanduser()
    if local.is_dir():
        return local
    if local.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", name) or name.endswith(".json"):
        raise InputError(f"There is no {what} at {name}: it is not a folder, nor a hub id like owner/name.")
    if "/" in name and Path(name.partition("/")[0]).is_dir():
        raise InputError(f"There is no {what} at {name}. Check the path.")
    from huggingface_hub import snapshot_download, utils

    repository, _, revision = name.partition("@")
    had_bars = not utils.are_progress_bars_disabled()  # which it draws even for files that it has already
    try:
        if had_bars:
            utils.disable_progress_bars()
        with if_slow(f"Downloading the {what} {name}."):
            return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # the hub's errors have no common base across its versions
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"There is no {what} at the path {name}, and the hub did not provide one ({reason}). "
            "Check the name; a gated model also needs `hf auth login`."
        ) from None
    finally:
        if had_bars:
            utils.enable_progress_bars()
