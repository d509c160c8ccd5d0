"""A folder of checksummed entries that many processes share."""

import fcntl
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from magi_compiler.cache import entries, layout
from magi_compiler.cache.entries import BadEntry, Entry
from magi_compiler.errors import CacheError, warn

TEMPORARY_PREFIX = ".writing-"
# A lock dies with its process, so only a holder that hangs is waited for this long. Locks merely save work.
_LOCK_TIMEOUT_SECONDS = 600
_FOLDER_ATTEMPTS = 10

_warned: set[Path] = set()


class Store:
    """Reads and writes the named entries in a cache folder. A read gives a whole entry or raises `BadEntry`."""

    def __init__(self, root: Path, trust_shared: bool = False) -> None:
        self.root = root
        self.trust_shared = trust_shared

    def read(self, name: str) -> Entry:
        """Read and decode an entry. Raises `BadEntry`, with the cause, if it is missing, damaged or untrusted."""
        return entries.decode(name, self.read_bytes(name))

    def read_bytes(self, name: str) -> bytes:
        path = self.root / name
        try:
            if not self._is_private(path.parent):
                raise BadEntry("in a folder that every user can write")
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise BadEntry("not a file")
            if self._is_shared(status):
                raise BadEntry("writable by every user, and trust_shared_cache is not set")
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise BadEntry("missing") from None
        except OSError as error:
            raise BadEntry(f"unreadable: {error.strerror}") from None

    def last_used(self, name: str) -> float:
        try:
            return (self.root / name).stat().st_mtime
        except OSError:
            return 0.0

    def touch(self, names: Iterable[str]) -> None:
        """Mark entries as just used. A read-only cache keeps no such record."""
        for name in names:
            with suppress(OSError):
                os.utime(self.root / name)

    def write(self, name: str, entry: Entry, quietly: bool = False) -> bool:
        """Write an entry, and return whether that worked. A cache that cannot be written gives one warning."""
        try:
            if self._is_private((self.root / name).parent):
                self.write_bytes(name, entries.encode(name, entry))
                return True
        except OSError as error:
            if quietly:
                return False
            self._warn_once(
                f"The cache at {self.root} cannot be written ({error.strerror}), so the next process will compile "
                "again. Make room there, or set cache_root_dir to another folder."
            )
        return False

    def write_bytes(self, name: str, raw: bytes) -> None:
        """Replace a file atomically. There is no fsync, as the checksum catches a write that a crash tears."""
        path = self.root / name
        descriptor, temporary = _new_file_in(path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(raw)
            os.chmod(temporary, 0o644)
            os.replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def remove(self, name: str) -> None:
        """Remove an entry, and its folder if that leaves it empty."""
        with suppress(OSError):
            (self.root / name).unlink()
            (self.root / name).parent.rmdir()

    def names_in(self, folder: str) -> list[str]:
        try:
            names = [f"{folder}/{leaf}" for leaf in os.listdir(self.root / folder)]
        except OSError:
            return []
        return sorted(filter(layout.is_entry_name, names))

    def files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the name and `lstat` result of every file in the entries' folders, even one that is not ours."""
        for top in layout.FOLDERS:
            for folder, _, leaves in os.walk(self.root / top):
                for leaf in leaves:
                    with suppress(OSError):
                        path = Path(folder, leaf)
                        yield path.relative_to(self.root).as_posix(), path.lstat()

    @contextmanager
    def locked(self, kind: str, keys: Iterable[str]) -> Iterator[None]:
        """Lock the keys against other processes, where the folder allows it.

        Keys share 4,096 files of each kind, which are never deleted. Taking them in order rules out deadlock.
        """
        import filelock  # brings in asyncio, which a warm start need not pay for

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                if self._is_private(self.root / "locks"):
                    make_folder(self.root / "locks")
                    _require_flock(self.root / "locks")
                    for bucket in sorted({hashlib.sha256(key.encode()).hexdigest()[:3] for key in keys}):
                        path = self.root / "locks" / f"{kind}-{bucket}.lock"
                        stack.enter_context(filelock.FileLock(path, timeout=_LOCK_TIMEOUT_SECONDS, mode=0o644))
            yield

    def _is_shared(self, status: os.stat_result) -> bool:
        return not self.trust_shared and bool(status.st_mode & stat.S_IWOTH)

    def shared_folder(self, folder: Path) -> Path | None:
        """The first world-writable folder from this one up to the cache's root, unless such folders are trusted."""
        for path in (folder, *folder.parents):
            with suppress(OSError):
                if self._is_shared(status := path.stat()) and stat.S_ISDIR(status.st_mode):
                    return path
            if path == self.root:
                break
        return None

    def require_private(self) -> None:
        if (folder := self.shared_folder(self.root)) is not None:
            raise CacheError(
                f"Every user can write to {folder}, so nothing would be loaded from it. "
                "Run chmod -R o-w on it, or set trust_shared_cache."
            )

    def _is_private(self, folder: Path) -> bool:
        if (path := self.shared_folder(folder)) is not None:
            self._warn_once(
                f"The cache at {self.root} is not used: its entries are code, and every user can write to {path}. "
                "Take that right away (chmod -R o-w), or set trust_shared_cache if you trust them all."
            )
        return path is None

    def _warn_once(self, message: str) -> None:
        if self.root not in _warned:
            _warned.add(self.root)
            warn(message)


def _require_flock(folder: Path) -> None:
    """Raise OSError if `flock` is unsupported, as filelock would then use marker files that outlive a killed holder.

    This can go when the oldest filelock that is supported takes `fallback_to_soft=False`.
    """
    descriptor = os.open(folder / "probe.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def _new_file_in(folder: Path) -> tuple[int, str]:
    """Create a temporary file in the folder, retrying since another process may remove the folder while empty."""

    def attempt() -> tuple[int, str]:
        make_folder(folder)
        return tempfile.mkstemp(prefix=TEMPORARY_PREFIX, dir=folder)

    for _ in range(_FOLDER_ATTEMPTS - 1):
        with suppress(FileNotFoundError, FileExistsError):  # `mkdir` raises the second if it loses the race midway
            return attempt()
    return attempt()


def make_folder(path: Path) -> None:
    """Create a folder and its parents, each writable by its owner alone, whatever the umask."""
    if not path.is_dir():
        if not path.parent.exists():
            make_folder(path.parent)
        path.mkdir(mode=0o755, exist_ok=True)
