"""What the stages of one compile share."""

from dataclasses import dataclass

from magi_compiler.config import CompileConfig
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.shelf import Shelf
from magi_compiler.naming.references import Dependencies


@dataclass
class Job:
    config: CompileConfig
    shelf: Shelf
    dependencies: Dependencies
    record: Record
    progress: Progress
    reason: str  # why it is needed
