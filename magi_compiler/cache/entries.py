"""The format of every file in the cache.

    magic    8 bytes   b"MAGICACH"
    version  4 bytes   little-endian
    checksum 32 bytes  SHA-256 of the entry's name, a zero byte, and the body
    body               8-byte length of a JSON text; that text, {"data": ..., "blobs": [lengths]}; the blobs

The name is the path under the cache's root, so a file copied over another fails its checksum.
"""

import hashlib
import json
import struct
from dataclasses import dataclass, field
from typing import Any

FORMAT_VERSION = 1
MAGIC = b"MAGICACH"
_HEADER = struct.Struct("<8sI32s")
_LENGTH = struct.Struct("<Q")


class BadEntry(Exception):
    """Raised when a cache file is missing, damaged or of another format. The message follows "the entry is"."""


@dataclass
class Entry:
    """The contents of one file of the cache: JSON data, and binary data beside it."""

    data: Any
    blobs: list[bytes] = field(default_factory=list)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\0" + body).digest()


def encode(name: str, entry: Entry) -> bytes:
    text = json.dumps(
        {"data": entry.data, "blobs": [len(blob) for blob in entry.blobs]}, separators=(",", ":")
    ).encode()
    body = b"".join([_LENGTH.pack(len(text)), text, *entry.blobs])
    return _HEADER.pack(MAGIC, FORMAT_VERSION, _checksum(name, body)) + body


def decode(name: str, raw: bytes) -> Entry:
    if len(raw) < _HEADER.size + _LENGTH.size:
        raise BadEntry("cut short" if raw else "empty")
    magic, version, checksum = _HEADER.unpack_from(raw)
    body = raw[_HEADER.size :]
    if magic != MAGIC:
        raise BadEntry("not a cache entry")
    if version != FORMAT_VERSION:
        raise BadEntry(f"of format version {version}, and this release reads version {FORMAT_VERSION}")
    if checksum != _checksum(name, body):
        raise BadEntry("damaged: its checksum does not match")
    offset = _LENGTH.size + _LENGTH.unpack_from(body)[0]
    try:
        described = json.loads(body[_LENGTH.size : offset])
        entry = Entry(described["data"])
        for length in described["blobs"]:
            entry.blobs.append(body[offset : offset + length])
            offset += length
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
        raise BadEntry("malformed") from None
    if offset != len(body):
        raise BadEntry("malformed")
    return entry
