"""What has happened to a target in this process."""

from dataclasses import dataclass, field


@dataclass
class Record:
    traces: int = 0
    cache_hits: int = 0
    piece_compiles: int = 0
    eager_calls: int = 0
    pieces: int = 0
    unique_pieces: int = 0
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def absorb(self, other: "Record") -> None:
        """Add what came later."""
        for counter in ("traces", "cache_hits", "piece_compiles", "eager_calls"):
            setattr(self, counter, getattr(self, counter) + getattr(other, counter))
        if other.pieces:
            self.pieces, self.unique_pieces = other.pieces, other.unique_pieces
        self.reasons += other.reasons
        for text in other.notes:
            self.note(text)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] = self.seconds.get(stage, 0.0) + seconds
