"""The names of entries, which are their paths under the cache's root.

tags/<tag>/manifest         the programs stored under a tag
tags/<tag>/<id>.program
pieces/<key>/<id>.piece     shared by all tags; one id for each set of assumptions about sizes and ops
tuning/<key>.tuning         kernels chosen by measuring, for one kind of machine
locks/<xxx>.lock            empty; not entries
"""

import hashlib
import re

_HEX = "[0-9a-f]{32}"
_NAME = re.compile(
    rf"tags/[A-Za-z0-9_-]{{0,48}}-[0-9a-f]{{12}}/(manifest|{_HEX}\.program)|pieces/{_HEX}/{_HEX}\.piece|tuning/{_HEX}\.tuning"
)
FOLDERS = ("tags", "pieces", "tuning")


def is_entry_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def tag_folder(tag: str) -> str:
    """A tag's folder: a sanitised, readable prefix and a hash, so that any tag gets a distinct and safe path."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", tag)[:48].lstrip("-")
    return f"tags/{readable}-{hashlib.sha256(tag.encode(errors='backslashreplace')).hexdigest()[:12]}"


def manifest_name(tag: str) -> str:
    return f"{tag_folder(tag)}/manifest"


def program_name(tag: str, program_id: str) -> str:
    return f"{tag_folder(tag)}/{program_id}.program"


def piece_folder(key: str) -> str:
    return f"pieces/{key}"


def piece_name(key: str, piece_id: str) -> str:
    return f"{piece_folder(key)}/{piece_id}.piece"


def tuning_name(key: str) -> str:
    return f"tuning/{key}.tuning"
