"""The instruction sets of this CPU, and those that a build may use. Imports no torch.

On x86-64, kernels are not built with `-march=native`, which lets the compiler use whatever the CPU has. Each set is
turned on by its own flag instead, so that what a binary needs is known. A set goes by the name of that flag.
"""

import functools
import importlib
import platform
import subprocess
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

NATIVE = "native"
_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES = 0x6, 0xE6, 0x60000  # the bits of XCR0 by which the system says that it saves those registers
_EXTENDED = 0x80000001
_CPUINFO, _SVE_BYTES = Path("/proc/cpuinfo"), Path("/proc/sys/abi/sve_default_vector_length")


class _Bit(NamedTuple):
    """Where CPUID reports one instruction set."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    saved: int = 0  # the XCR0 bits of the registers that it needs
    listed_as: str = ""  # in /proc/cpuinfo, if under another name


# The instruction sets that each x86-64 microarchitecture level adds to the one before.
_LEVELS: dict[str, dict[str, _Bit]] = {
    "x86-64": {},
    "x86-64-v2": {
        "sse3": _Bit(1, 0, _ECX, 0, listed_as="pni"),
        "ssse3": _Bit(1, 0, _ECX, 9),
        "cx16": _Bit(1, 0, _ECX, 13),
        "sse4.1": _Bit(1, 0, _ECX, 19, listed_as="sse4_1"),
        "sse4.2": _Bit(1, 0, _ECX, 20, listed_as="sse4_2"),
        "popcnt": _Bit(1, 0, _ECX, 23),
        "sahf": _Bit(_EXTENDED, 0, _ECX, 0, listed_as="lahf_lm"),
    },
    "x86-64-v3": {
        "fma": _Bit(1, 0, _ECX, 12, _YMM),
        "movbe": _Bit(1, 0, _ECX, 22),
        "avx": _Bit(1, 0, _ECX, 28, _YMM),
        "f16c": _Bit(1, 0, _ECX, 29, _YMM),
        "bmi": _Bit(7, 0, _EBX, 3, listed_as="bmi1"),
        "avx2": _Bit(7, 0, _EBX, 5, _YMM),
        "bmi2": _Bit(7, 0, _EBX, 8),
        "lzcnt": _Bit(_EXTENDED, 0, _ECX, 5, listed_as="abm"),
    },
    "x86-64-v4": {
        "avx512f": _Bit(7, 0, _EBX, 16, _ZMM),
        "avx512dq": _Bit(7, 0, _EBX, 17, _ZMM),
        "avx512cd": _Bit(7, 0, _EBX, 28, _ZMM),
        "avx512bw": _Bit(7, 0, _EBX, 30, _ZMM),
        "avx512vl": _Bit(7, 0, _EBX, 31, _ZMM),
    },
}
# The sets in no level. Our kernels and Inductor's templates use a few. A backend that is not ours may use any.
_EXTENSIONS = {
    "pclmul": _Bit(1, 0, _ECX, 1, listed_as="pclmulqdq"),
    "aes": _Bit(1, 0, _ECX, 25),
    "adx": _Bit(7, 0, _EBX, 19),
    "avx512ifma": _Bit(7, 0, _EBX, 21, _ZMM),
    "sha": _Bit(7, 0, _EBX, 29, listed_as="sha_ni"),
    "avx512vbmi": _Bit(7, 0, _ECX, 1, _ZMM),
    "avx512vbmi2": _Bit(7, 0, _ECX, 6, _ZMM, "avx512_vbmi2"),
    "gfni": _Bit(7, 0, _ECX, 8),
    "vaes": _Bit(7, 0, _ECX, 9, _YMM),
    "vpclmulqdq": _Bit(7, 0, _ECX, 10, _YMM),
    "avx512vnni": _Bit(7, 0, _ECX, 11, _ZMM, "avx512_vnni"),
    "avx512bitalg": _Bit(7, 0, _ECX, 12, _ZMM, "avx512_bitalg"),
    "avx512vpopcntdq": _Bit(7, 0, _ECX, 14, _ZMM, "avx512_vpopcntdq"),
    "amx-bf16": _Bit(7, 0, _EDX, 22, _TILES, "amx_bf16"),
    "avx512fp16": _Bit(7, 0, _EDX, 23, _ZMM, "avx512_fp16"),
    "amx-tile": _Bit(7, 0, _EDX, 24, _TILES, "amx_tile"),
    "amx-int8": _Bit(7, 0, _EDX, 25, _TILES, "amx_int8"),
    "avxvnni": _Bit(7, 1, _EAX, 4, _YMM, "avx_vnni"),
    "avx512bf16": _Bit(7, 1, _EAX, 5, _ZMM, "avx512_bf16"),
    "amx-fp16": _Bit(7, 1, _EAX, 21, _TILES, "amx_fp16"),
    "avxifma": _Bit(7, 1, _EAX, 23, _YMM, "avx_ifma"),
    "avxvnniint8": _Bit(7, 1, _EDX, 4, _YMM),
    "avxneconvert": _Bit(7, 1, _EDX, 5, _YMM),
    "avxvnniint16": _Bit(7, 1, _EDX, 10, _YMM),
    "apxf": _Bit(7, 1, _EDX, 21, 1 << 19, "apx"),
    "sse4a": _Bit(_EXTENDED, 0, _ECX, 6),
}
_SETS = {name: bit for added in (*_LEVELS.values(), _EXTENSIONS) for name, bit in added.items()}
LEVELS = tuple(_LEVELS)
EXTENSIONS = frozenset(_EXTENSIONS)


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


@functools.cache
def features() -> frozenset[str]:
    """The instruction sets that this CPU supports, by compiler flag on x86-64 and by the system's names elsewhere."""
    if not is_x86():
        return _of_another_architecture()
    with suppress(ImportError, AttributeError):  # the extension is optional
        native = importlib.import_module("magi_compiler._native")
        return from_cpuid(functools.cache(native.cpuid), native.saved_registers())
    listed = _listed()
    return frozenset(name for name, bit in _SETS.items() if (bit.listed_as or name) in listed)


def from_cpuid(cpuid: Callable[[int, int], tuple[int, ...]], saved: int) -> frozenset[str]:
    """The instruction sets that CPUID reports and XCR0 (`saved`) enables. `cpuid` takes a leaf and a subleaf."""
    return frozenset(
        name
        for name, each in _SETS.items()
        if cpuid(each.leaf, each.subleaf)[each.register] >> each.bit & 1 and saved & each.saved == each.saved
    )


def _listed() -> list[str]:
    with suppress(OSError, StopIteration), _CPUINFO.open() as lines:
        return next(line for line in lines if line.lower().startswith(("flags", "features"))).split()[2:]
    return []


def _of_another_architecture() -> frozenset[str]:
    """The features of a non-x86 CPU as `-march=native` reads them, plus the SVE length that code is built for."""
    if listed := _listed():
        with suppress(OSError):
            listed.append(f"sve-{_SVE_BYTES.read_text().strip()}-bytes")
        return frozenset(listed)
    model = _mac_chip() or f"{platform.machine()} on {platform.node()}"  # or only this host is known to fit
    return frozenset([model.replace(" ", "-")])


def _mac_chip() -> str:
    """The processor's model, such as "Apple M2 Pro", which decides its instructions. Empty on another system."""
    if sys.platform != "darwin":
        return ""
    command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=10).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def of_level(level: str) -> frozenset[str]:
    return frozenset(name for each in LEVELS[: LEVELS.index(level) + 1] for name in _LEVELS[each])


def highest_level(present: Iterable[str]) -> str:
    """The highest x86-64 level whose instruction sets are all present. Empty on other architectures."""
    sets = frozenset(present)
    return next(level for level in reversed(LEVELS) if of_level(level) <= sets) if is_x86() else ""


def usable(target: str, present: Iterable[str] | None = None) -> frozenset[str]:
    """The instruction sets that code for this `cpu_target` may use, out of `present` (by default this CPU's)."""
    sets = features() if present is None else frozenset(present)
    return sets if target == NATIVE else sets & of_level(target)


def flags_for(target: str) -> list[str]:
    """The x86-64 compiler flags that replace `-march=native`. They omit `EXTENSIONS`, which seldom help."""
    tuning = "native" if target == NATIVE else "generic"
    return ["-march=x86-64", f"-mtune={tuning}", *(f"-m{name}" for name in sorted(usable(target) - EXTENSIONS))]


def extensions_in(flags: Iterable[str]) -> frozenset[str]:
    """The extensions that these compiler flags enable. A `-march` other than x86-64 counts as all of this CPU's."""
    words = list(flags)
    if any(word.startswith("-march=") and word != "-march=x86-64" for word in words):
        return features() & EXTENSIONS
    return EXTENSIONS.intersection(word[2:] for word in words if word.startswith("-m"))


def macro_of(name: str) -> str:
    """The macro that the compiler defines when this instruction set is enabled, such as `__AVX2__`."""
    return f"__{name.upper().replace('-', '_').replace('.', '_')}__"
