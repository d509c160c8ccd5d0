"""Counters and timings of one decorated function in this process, such as traces, cache hits and eager calls."""

import time
from dataclasses import dataclass, field, fields

_REMEMBERED = 200  # misses and stages; a server that never compiles may miss on every call
_OTHER_REASONS = "other reasons"


@dataclass(frozen=True)
class Stage:
    name: str
    detail: str
    started: float  # seconds, on this process's clock
    seconds: float


@dataclass
class Counts:
    """The counts of a `Report`, which can be summed over targets."""

    traces: int = 0
    reused_layers: int = 0
    cache_hits: int = 0
    piece_compiles: int = 0
    compiled_calls: int = 0
    eager_calls: int = 0
    background_compiles: int = 0
    miss_counts: dict[str, int] = field(default_factory=dict)

    def count_miss(self, reason: str, count: int = 1) -> None:
        if reason not in self.miss_counts and len(self.miss_counts) >= _REMEMBERED:
            reason = _OTHER_REASONS
        self.miss_counts[reason] = self.miss_counts.get(reason, 0) + count

    def add_counts(self, other: "Counts") -> None:
        for counter in (each.name for each in fields(Counts) if each.type is int):
            if count := getattr(other, counter):  # other threads count calls meanwhile, so those are left alone
                setattr(self, counter, getattr(self, counter) + count)
        for reason, count in other.miss_counts.copy().items():
            self.count_miss(reason, count)


@dataclass
class Stats(Counts):
    """Counts, reasons and timings. Each compile fills in a new one, which is then merged into longer-lived ones."""

    pieces: int = 0
    unique_pieces: int = 0
    reasons: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    timeline: list[Stage] = field(default_factory=list)

    def spend(self, stage: str, started: float, detail: str = "") -> None:
        """Record the time from `started` until now as spent in this stage."""
        self.timeline.append(Stage(stage, detail or stage, started, time.perf_counter() - started))
        self.seconds[stage] = self.seconds.get(stage, 0.0) + self.timeline[-1].seconds

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def absorb(self, other: "Stats") -> None:
        """Merge in stats that were gathered later."""
        self.add_counts(other)
        if other.pieces:
            self.pieces, self.unique_pieces = other.pieces, other.unique_pieces
        self.reasons += other.reasons
        self.misses = list(dict.fromkeys(self.misses + other.misses))[-_REMEMBERED:]
        self.timeline += other.timeline[: max(_REMEMBERED - len(self.timeline), 0)]
        for text in other.notes:
            self.note(text)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds
