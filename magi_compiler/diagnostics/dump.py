"""Writing the graphs and generated code of each compile to files under `dump_dir`."""

from collections.abc import Callable
from pathlib import Path

from magi_compiler.errors import warn
from magi_compiler.fingerprint.digests import digest
from magi_compiler.runtime.program import Artifact, Glue
from magi_compiler.runtime.script import to_python


def readable_glue(glue: Glue) -> str:
    legend = [f"# {name} is {payload}" for name, (_, payload) in glue.script.names.items()]
    legend += [
        f"# piece{index} is piece {call.piece + 1}, in {call.where or 'the target'}"
        for index, call in enumerate(glue.calls)
    ]
    return "\n".join([*legend, to_python(glue.script)])


def write(root: Path, tag_folder: str, glue: Glue, artifact: Callable[[str], Artifact]) -> None:
    folder = root / Path(tag_folder).name / digest(to_python(glue.script), *glue.pieces)[:12]
    files = {"glue.py": readable_glue(glue)}
    for number, name in enumerate(glue.pieces, 1):
        for title, text in artifact(name).texts.items():
            files[f"piece{number}_{''.join(letter if letter.isalnum() else '_' for letter in title)}.py"] = text
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        warn(f"The dump cannot be written to {root} ({error.strerror}). Set dump_dir to another folder.")
