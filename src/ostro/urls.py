"""Keeps the secrets in URLs out of all that Ostro writes: passwords, tokens and signed queries.

Where a URL comes in, each secret is replaced by a name such as `hidden-1a2b3c4d5e6f`. Only the environment has the
secret itself, which a launch's other processes inherit, and it is put back where the URL is opened.
"""

import hashlib
import hmac
import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any

from platformdirs import user_state_path

from ostro.errors import InputError

_SCHEME = r"[A-Za-z][\w+.:-]+://"
_NAME = r"hidden-([0-9a-f]{12})"
_VARIABLE = "OSTRO_HIDDEN_"
_OVER_HTTP = re.compile(r"(?<=://)[^/?#]+(?=@)|(?<=[?#]).+")  # a user with a password or a token, and any query
_ELSEWHERE = re.compile(r"(?<=://)[^/:@]*:(?!:)(?:[^/]*|.*?)(?=@)|(?<=\?)[^/]*=.*")  # where `?` may be a wildcard
_FLAGS = re.compile(r"(\w+=(true|false|0|1)(&|$))+")  # as in ?download=true


class MissingSecret(InputError):
    """A URL that came from a run, without the secret that it had."""


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(_SCHEME, place) is not None


def hide(value: Any) -> Any:
    """Replace the secrets of a URL, or of those in a JSON value, by names that `reveal` knows."""
    return _each_url(value, lambda url: _with_secrets_replaced(url, _name_of))


def reveal(value: Any) -> Any:
    """Undo `hide`."""

    def secret(name: re.Match[str]) -> str:
        if _VARIABLE + name[1] not in os.environ:
            raise MissingSecret(
                f"{name.string} had a password or a query, which Ostro does not store. Give the whole URL again, "
                "in the recipe or as an override."
            )
        return os.environ[_VARIABLE + name[1]]

    return _each_url(value, lambda url: re.sub(_NAME, secret, url))


def known_secrets() -> dict[str, str]:
    """Return the environment variables that another process needs to `reveal` what this one has hidden."""
    return {variable: secret for variable, secret in os.environ.items() if variable.startswith(_VARIABLE)}


def bare(url: str) -> str:
    """Return a URL without its secrets, which stays the same when they are renewed."""
    return re.sub(f"{_NAME}@|[?#]{_NAME}", "", hide(url))


def copy_name(url: str) -> str:
    """Name the local copy of a URL's folder."""
    name = re.sub(r"[^\w-]", "_", PurePosixPath(url := bare(url)).name)
    return f"{name}-{hashlib.sha256(json.dumps(url).encode()).hexdigest()[:16]}"


def redacted(text: str) -> str:
    """Remove the secrets from free text, such as a library's error message."""
    for secret in known_secrets().values():
        text = text.replace(secret, "hidden") if len(secret) > 7 else text  # a shorter one may be there by chance
    return re.sub(r"\b\w{2,16}://[^\s'\"]+", lambda url: _with_secrets_replaced(url[0], lambda _: "hidden"), text)


def _each_url(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_url(key, change): _each_url(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_url(item, change) for item in value]
    return change(value) if is_url(value) else value


def _with_secrets_replaced(url: str, name_of: Callable[[str], str]) -> str:
    def replaced(secret: re.Match[str]) -> str:
        is_harmless = re.fullmatch(f"hidden|{_NAME}", secret[0]) or _FLAGS.fullmatch(secret[0])
        return secret[0] if is_harmless else name_of(secret[0])

    links = re.split(r"::(?=[\w+.-]+://)", url)  # of fsspec's chain
    return "::".join((_OVER_HTTP if link[:4].lower() == "http" else _ELSEWHERE).sub(replaced, link) for link in links)


def _name_of(secret: str) -> str:
    """The name is keyed, so that a weak password cannot be guessed from it."""
    name = hmac.new(_key(), secret.encode(errors="surrogateescape"), "sha256").hexdigest()[:12]
    os.environ[_VARIABLE + name] = secret
    return f"hidden-{name}"


@cache
def _key() -> bytes:
    """Return the user's own key, under which a URL has the same name in every launch."""
    path, key = user_state_path("ostro") / "url-key", secrets.token_bytes(32)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(key)
    with suppress(OSError):
        return path.read_bytes() or key
    return key
