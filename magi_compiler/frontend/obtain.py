"""What happens on a miss: load a program that fits, or else compile one if the settings allow it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from magi_compiler import dims
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CacheMissError
from magi_compiler.frontend import forks, offloading
from magi_compiler.frontend.family import Family
from magi_compiler.frontend.job import Job
from magi_compiler.frontend.progress import Progress
from magi_compiler.frontend.record import Record
from magi_compiler.frontend.search import Search
from magi_compiler.frontend.shelf import program_ingredients
from magi_compiler.naming.references import Dependencies
from magi_compiler.runtime.link import Variant
from magi_compiler.runtime.signature import Signature

log = logging.getLogger("magi_compiler")


@dataclass(frozen=True)
class Refusal:
    """The call is to run eagerly."""

    warning: str = ""


@forks.waiting_for_imports()
def obtain(
    family: Family,
    config: CompileConfig,
    signature: Signature,
    roots: Sequence[Any],
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    is_full: bool,
    record: Record,
) -> Variant | Refusal:
    started, shelf, dependencies = time.perf_counter(), family.shelf(config), Dependencies()
    specs = family.options.dims_for(signature.function)
    marks = dims.marks_for_call(signature.function, specs, *arguments)
    search = Search(shelf, program_ingredients(config, specs), roots, shelf.linker(config, dependencies))
    variant = search.run(record)
    record.spend("loading", started)
    if variant is not None:
        return variant
    record.misses.append(search.reason)
    if (refusal := _refusal(family, config, search.reason, is_full)) is not None:
        return refusal
    log.info("%s: compiling, because %s", shelf.tag, search.reason)
    with Progress(shelf.tag, record) as progress:
        progress.stage("importing the compiler")
        from magi_compiler.frontend.pipeline import Call, compile_variant

        device = offloading.device_of_call(*arguments) if config.offload_config.model_cpu_offload else None
        call = Call(signature, roots, marks, search.ingredients, device)
        return compile_variant(call, Job(config, shelf, dependencies, record, progress, search.reason))


def _refusal(family: Family, config: CompileConfig, reason: str, is_full: bool) -> Refusal | None:
    tag = family.options.tag
    if config.assert_cache_hit:
        raise CacheMissError(
            f"{tag} would have to compile, and assert_cache_hit is set. Against the nearest entry: {reason}. "
            "Warm the cache with this call, or turn assert_cache_hit off."
        )
    if not config.compile_on_miss:
        level = logging.INFO if family.record.eager_calls else logging.WARNING
        log.log(level, "%s runs eagerly, as compile_on_miss is off: %s", tag, reason)
        return Refusal()
    if is_full:
        return Refusal(
            f"has {config.max_variants} variants, and runs new cases eagerly. What keeps changing: {reason}. "
            "Keep that value fixed or pass it as a tensor, or raise max_variants"
        )
    return None
