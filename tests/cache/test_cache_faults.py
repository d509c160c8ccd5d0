import errno
import fcntl
import os
import platform
import random
import shutil
import stat
import time
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support import Stack, close, compiled_and_eager, compiled_only, is_hit, settings

from magi_compiler import MagiError, MagiWarning, magi_compile
from magi_compiler.backends.inductor.load import binaries
from magi_compiler.cache import entries, eviction, layout, manifest
from magi_compiler.cache import store as store_module
from magi_compiler.cache.entries import BadEntry, Entry
from magi_compiler.cache.store import Store
from magi_compiler.errors import Malformed
from magi_compiler.runtime import functions
from magi_compiler.runtime.program import Artifact, Program

X = torch.randn(4, 8)


def start(**options):
    """A new target shares nothing in memory with earlier ones, so to the cache it is a new process."""
    model, eager = compiled_and_eager(Stack().requires_grad_(False), **options)
    close(model(X), eager(X))
    return compiled_only(model)


def entry_files(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file() and path.suffix != ".lock")


def flipped(raw, position):
    return raw[:position] + bytes([raw[position] ^ 1]) + raw[position + 1 :]


DAMAGE = {
    "empty": lambda raw: b"",
    "cut short": lambda raw: raw[:20],
    "checksum": lambda raw: raw[:-1],
    "damaged": lambda raw: flipped(raw, len(raw) // 2),
    "format version 7": lambda raw: raw[:8] + b"\7" + raw[9:],
    "missing": None,
}


@pytest.mark.parametrize("pattern", ["manifest", "*.program", "*.piece"])
def test_a_damaged_file_is_a_reported_miss_that_heals(cache, pattern, backend):
    start()
    for word, damage in DAMAGE.items():
        path = next(cache.rglob(pattern))
        path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
        report = start()
        assert report.traces == 1 and report.piece_compiles == (pattern == "*.piece")
        assert word in report.reasons[0] or "nothing under the tag" in report.reasons[0] and word == "missing"
        assert start().traces == 0


def test_a_file_copied_over_another_is_not_loaded(cache):
    start()
    shutil.copy(*cache.rglob("*.piece"))
    assert start().piece_compiles == 1


def test_the_cache_holds_only_checked_entries(cache, inductor):
    model = magi_compile(Stack())
    model(X).sum().backward()
    names = [path.relative_to(cache).as_posix() for path in entry_files(cache)]
    assert len(names) > 2 and all(layout.is_entry_name(name) and Store(cache).read(name) for name in names)


WORKER = """
    class Layer(nn.Module):
        def forward(self, x):
            return x.sin() * 2

    exec(os.environ.get("PREPARE", ""))
    model, x = magi_compile(nn.Sequential(Layer(), Layer(), nn.Linear(4, 4), nn.Tanh())), torch.randn(3, 4)
    with torch.no_grad():
        same(model(x), model.forward.original(x))
    emit(model)
"""

KILL = """
real, calls = os.replace, []
def replace(source, target):
    if "/cache/" in str(target):
        calls.append(target)
        if len(calls) == {0}:
            os.truncate(source, 30)
            os.kill(os.getpid(), 9)
    real(source, target)
os.replace = replace
"""


@pytest.mark.parametrize("write", [1, 2, 3, 4])
def test_a_process_killed_in_a_write(project, write):
    project.write("main.py", WORKER)
    killed = project.start(PREPARE=KILL.format(write))
    killed.communicate()
    assert killed.returncode == -9
    found = project.run()
    assert (found["traces"], found["piece_compiles"], found["notes"]) == (1, max(0, 3 - write), [])


@pytest.mark.parametrize("name", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_eight_processes_race(project, name):
    project.write("main.py", WORKER)
    found = [project.finish(each) for each in [project.start(MAGI_COMPILE_BACKEND=name) for _ in range(8)]]
    assert sum(each["piece_compiles"] for each in found) == found[0]["unique_pieces"] == 2
    assert is_hit(project.run(MAGI_COMPILE_BACKEND=name))


def refuse_writes(monkeypatch, cache, code):
    """Permissions would not stop a test that runs as root."""

    def refusing(real, is_write=lambda *args, **kwargs: True):
        def call(path, *args, **kwargs):
            if str(path).startswith(str(cache)) and is_write(*args, **kwargs):
                raise OSError(code, os.strerror(code))
            return real(path, *args, **kwargs)

        return call

    monkeypatch.setattr(os, "open", refusing(os.open, lambda flags, *_, **__: flags & (os.O_WRONLY | os.O_RDWR)))
    for name in ("utime", "mkdir", "replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


def test_a_read_only_cache_serves_hits(cache, monkeypatch):
    start()
    refuse_writes(monkeypatch, cache, errno.EROFS)
    assert start().cache_hits == 1
    with pytest.warns(MagiWarning, match="Read-only"):
        assert start(model_tag="other").piece_compiles == 0


def test_a_full_disk_warns_once(cache, monkeypatch):
    refuse_writes(monkeypatch, cache, errno.ENOSPC)
    with pytest.warns(MagiWarning, match="No space left") as caught:
        start(), start()
    assert len(caught) == 1


@pytest.mark.parametrize("below", ["", "inner"])
def test_an_unusable_folder_warns_once(cache, below):
    cache.write_text("a file")
    with pytest.warns(MagiWarning, match="cannot be written") as caught:
        start(config_patch=settings(cache_root_dir=cache / below))
    assert len(caught) == 1 and cache.read_text() == "a file"


def test_a_disabled_cache_is_left_alone(cache):
    start(config_patch=settings(disable_cache=True))
    assert not cache.exists()


def test_the_least_recently_used_are_evicted(cache):
    def run(amount, **values):
        fn = magi_compile(eval(f"lambda x: x + {amount}"), model_tag=str(amount), config_patch=settings(**values))
        close(fn(X), X + amount)
        time.sleep(0.02)  # file times are coarse
        return compiled_only(fn).traces

    run(1), run(2), run(1)
    (cache / "tags" / "notes.txt").write_text("the user's")
    limit = sum(path.stat().st_size for path in entry_files(cache)) + 100
    run(3, cache_max_bytes=limit)
    assert sum(path.stat().st_size for path in entry_files(cache)) <= limit
    assert [run(1), run(3), run(2)] == [0, 0, 1] and (cache / "tags" / "notes.txt").exists()


def test_a_running_target_outlives_its_entries(cache, backend):
    model, eager = compiled_and_eager(Stack().requires_grad_(False))
    model(X)
    eviction.evict(Store(cache), 0)
    assert not entry_files(cache)
    model.layers[2].scale = eager.layers[2].scale = 2.0
    close(model(X), eager(X))
    assert len(list(cache.rglob("*.piece"))) == compiled_only(model, traces=2).unique_pieces


def test_abandoned_temporary_files_are_removed(cache):
    start()
    old, new = (next(cache.glob("tags/*")) / f".writing-{age}" for age in ("old", "new"))
    old.touch(), new.touch(), os.utime(old, (0, 0))
    eviction.evict(Store(cache), 2**30)
    assert new.exists() and not old.exists()


def test_manifests_are_bounded(cache, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_PROGRAMS", 3)
    fn = magi_compile(lambda x, name: x + len(name), model_tag="tag")
    for length in range(6):
        fn(X, "a" * length)
    assert len(manifest.read(Store(cache), "tag").listings) == len(list(cache.rglob("*.program"))) == 3


def test_a_job_with_too_many_programs_still_finds_most(cache, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_PROGRAMS", 4)
    for _ in range(2):
        fn = magi_compile(lambda x, name: x + len(name), model_tag="tag")
        for name in "abcde":
            fn(X, name)
    assert compiled_only(fn).cache_hits >= 2


def test_an_idle_program_makes_room_first(cache, monkeypatch):
    monkeypatch.setattr(manifest, "MAX_PROGRAMS", 4)
    store = Store(cache)
    for digit in "01234":
        store.write(name := layout.program_name("tag", digit * 32), Entry({}))
        if digit == "1":
            os.utime(cache / name, (1, 1))
        manifest.add(store, "tag", manifest.Listing(digit * 32, {}, []))
    assert [listing.id[0] for listing in manifest.read(store, "tag").listings] == list("4320")


def test_a_write_survives_the_removal_of_its_empty_folder(cache, monkeypatch):
    make_folder, races = store_module.make_folder, [1, 2]
    name = layout.piece_name("0" * 32, "0" * 32)

    def make_and_lose(path):
        make_folder(path)
        if path == (cache / name).parent and races and races.pop():
            path.rmdir()  # as `clear` and `prune` do in another process

    monkeypatch.setattr(store_module, "make_folder", make_and_lose)
    assert Store(cache).write(name, Entry(1)) and Store(cache).read(name).data == 1 and not races


def rewrite(cache, pattern, change):
    """The entries stay whole, with a right checksum."""
    for path in cache.rglob(pattern):
        entry = Store(cache).read(name := path.relative_to(cache).as_posix())
        change(entry)
        Store(cache).write(name, entry)


def spoil_code(entry):
    entry.blobs[:] = [b"nonsense" for _ in entry.blobs]
    if not entry.blobs:
        entry.data["code"]["script"][1].append(["Return", ["("]])


@pytest.mark.parametrize("is_training", [False, True])
def test_a_piece_that_does_not_load_is_a_reported_miss_that_heals(cache, backend, is_training, monkeypatch):
    def run():
        monkeypatch.setattr(binaries, "_kernels", {})  # as in a new process
        model, eager = compiled_and_eager(torch.nn.Sequential(torch.nn.LayerNorm(8)).requires_grad_(is_training))
        close(model(X), eager(X))
        return compiled_only(model)

    run()
    rewrite(cache, "*.piece", spoil_code)
    report = run()
    assert (report.traces, report.piece_compiles) == (1, 1) and "not loadable" in report.reasons[0]
    assert any("not loadable" in note for note in report.notes)
    report = run()
    assert (report.traces, report.notes) == (0, [])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs versioned symbols")
def test_a_kernel_that_needs_a_newer_libstdcxx_is_built_again(cache, inductor, monkeypatch):
    """The keys leave out the system's libraries, because the dynamic loader checks just what a binary needs of them."""

    def run():
        monkeypatch.setattr(binaries, "_kernels", {})  # as in a new process
        function = magi_compile(lambda x: x.sin() + 1)
        close(function(X), X.sin() + 1)
        return compiled_only(function)

    def need_more(entry):
        entry.blobs[:] = [bytes(blob).replace(b"CXXABI_1.3", b"CXXABI_9.3") for blob in entry.blobs]

    run()
    rewrite(cache, "*.piece", need_more)
    report = run()
    assert report.piece_compiles == 1 and "CXXABI_9.3" in report.reasons[0]
    assert run().traces == 0


def test_without_flock_no_lock_can_outlive_its_process(cache, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented")))
    with Store(cache).locked("piece", ["key"]):
        assert not list(cache.glob("locks/piece-*"))
    assert [start().traces for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_new_program_replaces_the_stored_pieces_that_do_not_load(cache, fullgraph):
    start()
    rewrite(cache, "*.piece", spoil_code)
    report = start(model_tag="another", config_patch=settings(fullgraph=fullgraph))
    assert report.piece_compiles == 2 and any("not loadable" in note for note in report.notes)
    assert start().traces == 0


def test_a_piece_that_did_not_load_once_is_tried_again(cache, monkeypatch):
    start()
    model = magi_compile(Stack().requires_grad_(False), config_patch=settings(assert_cache_hit=True))
    with monkeypatch.context() as patch, pytest.raises(MagiError, match="not loadable .MemoryError"):
        patch.setattr(functions, "instantiate", Mock(side_effect=MemoryError))
        model(X)
    model(X)
    compiled_only(model, cache_hits=1, traces=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.blobs.__setitem__(0, b"nonsense"),
        lambda entry: entry.data["bytecode"]["globals"].update(gone=["name", "no_such_module:name"]),
        lambda entry: entry.data["glue"]["script"][1].append(["Return", ["("]]),
    ],
    ids=["bytecode", "name", "glue"],
)
def test_a_program_that_does_not_link_is_a_reported_miss_that_heals(cache, change):
    start()
    rewrite(cache, "*.program", change)
    report = start()
    assert (report.traces, report.piece_compiles) == (1, 0) and "cannot be linked" in report.notes[0]
    report = start()
    assert (report.traces, report.notes) == (0, [])


def test_only_the_owner_can_write_entries(cache):
    before = os.umask(0)
    try:
        start(config_patch=settings(cache_root_dir=cache / "a" / "b"))
    finally:
        os.umask(before)
    assert not [path for path in (cache, *cache.rglob("*")) if path.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)]


@pytest.mark.parametrize("folder", [".", "pieces"])
def test_a_folder_that_everyone_can_write_is_not_loaded_from(cache, folder):
    start()
    (cache / folder).chmod(0o777)
    with pytest.warns(MagiWarning, match="trust_shared_cache"):
        assert start().piece_compiles == 2
    assert start(config_patch=settings(trust_shared_cache=True)).traces == 0


def test_no_tag_leaves_the_folder(cache, tmp_path):
    tags = [
        "../../out",
        str(tmp_path / "absolute"),
        "a/b",
        "a_b",
        "A_B",
        ".",
        "..",
        "x" * 999,
        "\0\n",
        "模型",
        "\udc80",
    ]
    assert [start(model_tag=tag).traces for tag in tags * 2] == [1] * len(tags) + [0] * len(tags)
    assert list(tmp_path.iterdir()) == [cache] and len(list(cache.glob("tags/*/manifest"))) == len(tags)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "tag", "needs", "x"]), inner),
    max_leaves=6,
)


def test_fuzz_the_readers(cache):
    start()
    store = Store(cache)
    names = [path.relative_to(cache).as_posix() for path in entry_files(cache)]

    def read(name, raw):
        entry = entries.decode(name, raw)
        if name.endswith("manifest"):
            return manifest.parse(name, entry)
        return (Program if name.endswith("program") else Artifact).from_parts(entry.data, entry.blobs)

    @hypothesis_settings(max_examples=300, derandomize=True, database=None, deadline=None)
    @given(st.sampled_from(names), st.integers(0), st.binary(min_size=1, max_size=40), JSON, st.integers())
    def check(name, position, noise, value, seed):
        raw = store.read_bytes(name)
        position %= len(raw)
        for damaged in (flipped(raw, position), raw[:position], raw[:position] + noise + raw[position:], noise):
            with pytest.raises(BadEntry):
                read(name, damaged)
        entry = store.read(name)  # then with a valid checksum over the wrong structure
        for data in (value, replaced_somewhere(entry.data, value, random.Random(seed))):
            try:
                read(name, entries.encode(name, Entry(data, entry.blobs)))
            except (BadEntry, Malformed):
                pass

    check()


def replaced_somewhere(data, value, chance):
    if not isinstance(data, list | dict) or not data or chance.random() < 0.2:
        return value
    key = chance.choice(list(data) if isinstance(data, dict) else range(len(data)))
    copied = data.copy()
    copied[key] = replaced_somewhere(data[key], value, chance)
    return copied
