"""The small files that travel with a tokenizer or a model: which they are, and how they are copied."""

import logging
import re
from pathlib import Path

from ostro.errors import InputError
from ostro.files import replacing

Files = dict[str, bytes]  # by path within the folder

TOKENIZER_SETTINGS = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
# Ostro reads none of these, but other programs do: llama.cpp needs the tokenizer.model of a Gemma or a Llama 2.
TOKENIZER_EXTRAS = [
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]
NOTICES = [
    spelling + ending
    for name in ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY")
    for spelling in (name, name.capitalize(), name.lower())
    for ending in ("", ".txt", ".md", "-MODEL")
]
CARD = "README.md"
MODEL_FILES = ["config.json", "generation_config.json", CARD, *NOTICES]
CARD_MARK = "- ostro\n"  # a tag in the model card, by which an earlier export is known


def matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()})


def read_files(folder: Path, patterns: list[str], strict: bool = False) -> Files:
    """A link to an unrelated file is never followed, since a copy may be published. `strict` refuses one."""
    paths = matching(folder, patterns)
    files = {}
    for path in paths:
        target = path.resolve()
        in_hub_cache = "blobs" in target.parts and re.fullmatch(r"[0-9a-f]{40,}", target.name)
        if target.name == path.name or in_hub_cache or folder / target.name in paths:
            try:
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}. Fetch it again, or remove it.") from None
        elif strict:
            raise InputError(f"{path} is a link to {target}, which would be copied. Remove it, or put the file there.")
        else:
            logging.getLogger("ostro").warning("Leaving out %s, which is a link to %s.", path, target)
    return files


def write_files(folder: Path, files: Files) -> None:
    for name, content in files.items():
        with replacing(folder / name) as scratch:
            scratch.write_bytes(content)


def remove_files(folder: Path, paths: list[Path]) -> None:
    """With the subfolders that this leaves empty."""
    for path in paths:
        path.unlink()
        if path.parent != folder and not any(path.parent.iterdir()):
            path.parent.rmdir()


def front_matter(card: bytes) -> str:
    """The YAML at the top of a model card."""
    found = re.match(r"---\n(.*?\n)---", card.decode("utf-8-sig", "replace").replace("\r\n", "\n"), re.DOTALL)
    return found[1] if found else ""


def is_export(folder: Path) -> bool:
    return (folder / CARD).is_file() and CARD_MARK in front_matter((folder / CARD).read_bytes())
