"""Compiling a piece with Inductor, which generates the code. The C++ kernels are built and stored by us."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from magi_compiler import machine
from magi_compiler._torch import inductor, inductor_repairs, library, partition, shapes
from magi_compiler.backends.inductor import extract_call, load_call, scratch, toolchain
from magi_compiler.backends.inductor.bindings import Kernel
from magi_compiler.backends.inductor.load_bundle import source_digest
from magi_compiler.backends.protocol import CompileRequest
from magi_compiler.config import CompileConfig
from magi_compiler.errors import CompileError, ConfigError, MagiError, Uncompilable, suggest, warn
from magi_compiler.fingerprint.digests import digest
from magi_compiler.fingerprint.literals import to_source
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.piece import IS_WEIGHT, IS_WRITTEN, Piece
from magi_compiler.kernels.operations import Convolution, Gemm
from magi_compiler.ops import registry
from magi_compiler.passes import gemm_nodes, manager
from magi_compiler.recompute.min_cut import Inputs, Recomputation, SavePlan
from magi_compiler.runtime.program import Artifact, Saved

# A trace that lasts this long is of a model whose kernels are worth a precompiled header.
_HEADER_DELAY_SECONDS = 1.0


def inductor_settings(config: CompileConfig) -> dict[str, Any]:
    options = config.inductor_options
    chosen = (
        inductor.mode_settings(options)
        if isinstance(options, str)
        else {k.replace("-", "_"): v for k, v in options.items()}
    )
    for name in chosen:
        if name not in inductor.setting_names():
            hint = suggest(name, inductor.setting_names())
            raise ConfigError(f"inductor_options names {name!r}, which Inductor does not have.{hint}")
    for name in filter(chosen.get, inductor.UNSAFE_SETTINGS):
        warn(f"inductor_options turns on {name}, which is ignored: it is not safe for pieces that layers share.")
    switches = {
        inductor.MAX_AUTOTUNE: config.enable_inductor_max_autotune,
        inductor.COORDINATE_DESCENT: config.enable_inductor_coordinate_descent_tuning,
    }
    return {
        **inductor.DEFAULT_SETTINGS,
        **{name: True for name, is_on in switches.items() if is_on},
        **chosen,
        **dict.fromkeys(inductor.UNSAFE_SETTINGS, False),
    }


@dataclass
class Pending:
    """An artifact whose binaries may still be building."""

    artifact: Artifact
    builds: "list[Future[bytes]]"
    kernel_libraries: "dict[str, Future[bytes]]"
    custom_ops: set[str]

    def finish(self) -> Artifact:
        self.artifact.files.update({f"library {number}": build.result() for number, build in enumerate(self.builds)})
        for name, build in self.kernel_libraries.items():
            try:
                self.artifact.files[load_call.KERNEL_LIBRARY + name] = build.result()
            except CompileError as error:  # it is one candidate among several
                self.artifact.notes.append(f"Matrix products do without the kernel in {name}. {error}")
                self.artifact.is_provisional |= isinstance(error, toolchain.BuildInterrupted)
        return self.artifact


class Generator:
    def __init__(self, config: CompileConfig) -> None:
        self._config, self._values = config, inductor_settings(config)
        self._header_timer: threading.Timer | None = None

    def _settings(self) -> AbstractContextManager[None]:
        uses_templates = any(self._values.get(name) for name in inductor.TEMPLATE_SETTINGS)
        return inductor.settings(self._values, trust_cpu_flags=not uses_templates)

    @contextmanager
    def session(self) -> Iterator[None]:
        if toolchain.cores() > 1 and not torch.cuda.is_initialized():
            with self._settings(), suppress(inductor.NoCompiler):
                command = inductor.compiler_command()
                self._header_timer = threading.Timer(_HEADER_DELAY_SECONDS, toolchain.start_header, [command])
                self._header_timer.start()
        try:
            yield
        finally:
            self._cancel_header_timer()
            toolchain.abandon_headers()

    def _cancel_header_timer(self) -> None:
        if self._header_timer is not None:
            self._header_timer.cancel()
            self._header_timer.join()

    def supports(self, node: Node) -> bool:
        return all(op.overloadpacket in inductor_repairs.COMPILED_DRAWS for op in effects_of(node).draws)

    def compile(self, request: CompileRequest) -> Pending:
        self._cancel_header_timer()
        with self._working_on(request.piece):
            return _PieceCompiler(request, self._config).run()

    def recomputations(self, request: CompileRequest) -> list[SavePlan]:
        with self._working_on(request.piece):
            return _PieceCompiler(request, self._config).recomputations()

    @contextmanager
    def _working_on(self, piece: Piece) -> Iterator[None]:
        try:
            with self._settings(), piece.in_modes():
                yield
        except Exception as error:
            if inductor.needs_unknown_size(error):
                raise Uncompilable("Inductor needs a data-dependent size's value") from None
            if isinstance(error, MagiError):
                raise
            raise _explained(error) from error


def _explained(error: Exception) -> CompileError:
    if inductor.lacks_compiler(error):
        return CompileError(
            f"There is no working C++ compiler ({machine.wanted_compiler()} was tried), and CPU kernels need one. "
            "Install g++, set CXX to a compiler, use a cache built on a like machine, or set backend='eager'."
        )
    cause = "\n".join(str(error).strip().splitlines()[:8])
    return CompileError(
        f"Inductor could not compile a piece: {type(error).__name__}: {cause}\nSet backend='eager' to run the same "
        "pieces uncompiled, or list the op at fault in pass_config.skip_ops."
    )


class _Planned(BaseException):
    """Ends a compile that has gone far enough, past the handlers that would wrap an error."""


class _PieceCompiler:
    """The compile of one piece."""

    def __init__(self, request: CompileRequest, config: CompileConfig) -> None:
        self.request, self.piece, self.config = request, request.piece, config
        self.custom_ops: set[str] = set()
        self.kernel_libraries: dict[str, Future[bytes]] = {}
        self.kernels: dict[str, Kernel] = {}  # by the digest of their source
        self.command: inductor.CompilerCommand | None = None
        self.choice: SavePlan | None = None

    def run(self) -> Pending:
        tensors = [example for example in self.piece.examples if isinstance(example, torch.Tensor)]
        is_simple = all(shapes.is_plain_tensor(tensor) and tensor.device.type == "cpu" for tensor in tensors)
        is_simple = is_simple and all(shapes.real_object(each) is None for each in self.piece.examples)
        artifact = (
            self._as_bare_call() if is_simple and not (self.piece.needs_grad and torch.is_grad_enabled()) else None
        )
        artifact = artifact or self._as_bundle()
        builds = toolchain.build(self.command, list(self.kernels.values())) if self.command else []
        artifact.code["libraries"] = [keys for keys, _ in builds]
        return Pending(artifact, [future for _, future in builds], self.kernel_libraries, self.custom_ops)

    def recomputations(self) -> list[SavePlan]:
        found: list[SavePlan] = []

        def stop(joint: partition.Joint) -> None:
            found.extend(self._recomputation(joint).choices())
            raise _Planned

        with suppress(_Planned), partition.choosing(stop):
            self._compile("bundle")
        return found

    def _recomputation(self, joint: partition.Joint) -> Recomputation:
        inputs = Inputs(self.piece.positions(IS_WEIGHT), self.piece.positions(IS_WRITTEN))
        return Recomputation(joint, inputs, registry.op_kinds(self.config))

    def _choose_kept(self, joint: partition.Joint) -> list[Node] | None:
        recomputation = self._recomputation(joint)
        self.choice = recomputation.default() if self.piece.keep is None else recomputation.named(self.piece.keep)
        return None if self.choice is None else recomputation.nodes_of(self.choice)

    def _defer_kernel(self, argument_types: Sequence[str], source: str) -> Callable[..., None]:
        self.command = self.command or inductor.compiler_command()
        name = source_digest(argument_types, source)
        key = digest(name, *self.command.flags)
        self.kernels[name] = Kernel(key, tuple(argument_types), source)
        return lambda *args: load_call.kernel(key)(*args)

    def _run_passes(self, graph: torch.fx.Graph) -> None:
        manager.run(self.config, "inference", graph)
        if gemm_nodes.gemms_in(graph):
            gemm_nodes.lower(graph, self.config)
            self.kernel_libraries = toolchain.build_kernel_libraries(inductor.compiler_command(), Gemm)

    def _compile(self, form: str) -> tuple[inductor.Compiled, Artifact]:
        self.kernels.clear()
        self.kernel_libraries = {}
        examples = self.examples = self.request.new_examples()
        module = self.piece.bare_module(self._run_passes if form == "call" else None)
        piece = self.piece
        with inductor_repairs.repaired(piece.opaque_ops(), piece.touches_written_memory(), piece.rounds_on_purpose()):
            compiled = inductor.compile_module(
                module, examples, scratch.new_folder(), self._defer_kernel, form != "call"
            )
        self.custom_ops.update(map(library.qualified_name, compiled.ops))
        return compiled, Artifact({"form": form}, texts=compiled.sources())

    def _as_bare_call(self) -> Artifact | None:
        compiled, artifact = self._compile("call")
        outputs = self.piece.graph.find_nodes(op="output")[0].args[0]
        if (bare := compiled.bare_call(len(self.piece.examples), len(outputs))) is None:
            return None
        found = extract_call.extract(
            bare.source,
            bare.constants,
            lambda *kernel: self.kernels[source_digest(*kernel)].key,
            bare.written,
            self._contexts(),
            manager.tunes_kernels(self.config),
        )
        if found is None or any(tensor.layout is not torch.strided for tensor in bare.constants.values()):
            return None
        if any(kind == "convolution" for kind, _ in found.sites.values()):
            self.kernel_libraries |= toolchain.build_kernel_libraries(inductor.compiler_command(), Convolution)
        layouts = {
            name: to_source((t.dtype, tuple(t.shape), t.stride(), t.storage_offset()))
            for name, t in bare.constants.items()
        }
        artifact.code.update(source=found.source, kernels=found.kernels, sites=found.sites, constants=layouts)
        for name, tensor in bare.constants.items():
            storage = tensor.untyped_storage()
            artifact.files[f"constant {name}"] = ctypes.string_at(storage.data_ptr(), storage.nbytes())
        return artifact

    def _contexts(self) -> list[str]:
        """The generated code has its casts built in, and calls `out=` kernels that autograd would refuse."""
        tracks_grad = torch.is_grad_enabled() and any(
            getattr(each, "requires_grad", False) for each in self.piece.examples
        )
        return [
            *(["autocast_disabled()"] if torch.is_autocast_enabled("cpu") else []),
            *(["torch.no_grad()"] if tracks_grad else []),
        ]

    def _as_bundle(self) -> Artifact:
        with partition.choosing(self._choose_kept):
            compiled, artifact = self._compile("bundle")
        tunes_products = manager.tunes_kernels(self.config) and compiled.multiplies_on_cpu()
        if tunes_products:
            self.kernel_libraries = toolchain.build_kernel_libraries(inductor.compiler_command(), Gemm)
        artifact.code.update(
            kernels={name: kernel.key for name, kernel in self.kernels.items()},
            tunes_products=tunes_products,
            repeated_ops=list(self.choice.repeated_ops if self.choice else ()),
        )
        for kept in self.choice.kept if self.choice else ():
            artifact.kept.append(Saved(kept.what, self.examples.formula(kept.size), kept.side, kept.position))
        try:
            artifact.files["bundle"] = compiled.serialise()
        except Exception as error:  # pickle raises whatever the object at fault raises
            artifact.live.append(compiled.function)
            artifact.notes.append(f"A piece is not cached, because torch cannot serialise it: {error}")
        return artifact
