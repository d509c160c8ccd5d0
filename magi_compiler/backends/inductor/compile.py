"""Compiling one subgraph (a *piece*) with Inductor. Inductor generates the code, and we build and store its kernels.

Inductor's Python wrapper is stored as data, called a *plan*. A *site* is a call in it whose kernel we autotune.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from magi_compiler import cpu, machine
from magi_compiler._torch import library, shapes
from magi_compiler._torch.dynamo import eager_layouts
from magi_compiler._torch.inductor import codegen, partition, repairs
from magi_compiler.backends.inductor import printer, scratch, supported
from magi_compiler.backends.inductor.cpp import toolchain
from magi_compiler.backends.inductor.cpp.bindings import GeneratedKernel
from magi_compiler.backends.inductor.load import binaries, rerun
from magi_compiler.backends.inductor.load.torch_loader import ENTRY_FILE, source_digest
from magi_compiler.backends.inductor.lower.pipeline import lower
from magi_compiler.backends.inductor.lower.statements import Unplannable
from magi_compiler.backends.inductor.lowered import Lowered, LoweredGraph, RerunRecipe, TorchLoader, Training
from magi_compiler.backends.protocol import CompileRequest
from magi_compiler.config import CompileConfig
from magi_compiler.errors import BackendFault, CompileError, ConfigError, MagiError, Uncompilable, suggest, warn
from magi_compiler.fingerprint.digests import digest
from magi_compiler.graph import nodes
from magi_compiler.graph.effects import effects_of
from magi_compiler.graph.piece import IS_EXPOSED, IS_WEIGHT, IS_WRITTEN, Piece
from magi_compiler.kernels.operations import Attention, Gemm
from magi_compiler.kernels.sites import site_class
from magi_compiler.ops import registry
from magi_compiler.passes import fused_attention, gemm_nodes, manager, site_ops
from magi_compiler.recompute import budget, min_cut
from magi_compiler.recompute.min_cut import SaveOption
from magi_compiler.runtime.absent_gradients import ZEROS, Flow
from magi_compiler.runtime.program import Artifact, Saved

# A trace that lasts this long is of a model whose kernels are worth a precompiled header.
_HEADER_DELAY_SECONDS = 1.0


def inductor_settings(config: CompileConfig) -> dict[str, Any]:
    options = config.inductor_options
    chosen = (
        codegen.mode_settings(options)
        if isinstance(options, str)
        else {k.replace("-", "_"): v for k, v in options.items()}
    )
    for name in chosen:
        if name not in codegen.setting_names():
            hint = suggest(name, codegen.setting_names())
            raise ConfigError(f"inductor_options names {name!r}, which Inductor does not have.{hint}")
    for name in filter(chosen.get, codegen.UNSAFE_SETTINGS):
        warn(f"inductor_options turns on {name}, which is ignored: it is not safe for pieces that layers share.")
    switches = {
        codegen.MAX_AUTOTUNE: config.enable_inductor_max_autotune,
        codegen.COORDINATE_DESCENT: config.enable_inductor_coordinate_descent_tuning,
    }
    return {
        **codegen.DEFAULT_SETTINGS,
        **{name: True for name, is_on in switches.items() if is_on},
        **chosen,
        **dict.fromkeys(codegen.UNSAFE_SETTINGS, False),
    }


@dataclass
class Pending:
    """A compiled piece whose binaries may still be building. `finish` waits for them, and returns its stored form."""

    artifact: Artifact
    lowered: Lowered
    builds: "list[Future[bytes]]"
    kernel_libraries: "dict[str, Future[bytes]]"
    custom_ops: set[str]
    extensions: frozenset[str] = frozenset()  # the instruction sets that its binaries need beyond a standard level

    @property
    def is_portable(self) -> bool:
        """Whether the piece takes its GPU from its inputs, and has no code for the host's CPU."""
        graphs, has_binaries = self.lowered.graphs, bool(self.builds or self.kernel_libraries)
        return bool(graphs) and not has_binaries and all(each.gpu and each.gpu.inputs for each in graphs)

    def finish(self) -> Artifact:
        self.artifact.code = self.lowered._asdict()
        self.artifact.files.update({f"library {number}": build.result() for number, build in enumerate(self.builds)})
        for name, build in self.kernel_libraries.items():
            try:
                self.artifact.files[binaries.KERNEL_LIBRARY + name] = build.result()
            except CompileError as error:  # it is one candidate among several
                self.artifact.notes.append(f"A piece does without the kernel in {name}. {error}")
                self.artifact.is_provisional |= isinstance(error, toolchain.BuildInterrupted)
        return self.artifact


class InductorCompiler:
    """The compiling half of `InductorBackend`, which makes one on first use and passes its calls on."""

    def __init__(self, config: CompileConfig) -> None:
        self._config, self._values = config, inductor_settings(config)
        self._header_timer: threading.Timer | None = None

    def _settings(self, piece: Piece | None = None) -> AbstractContextManager[None]:
        # torchao's `quantize_` turns coordinate descent on for the whole process. Its own tensors gain from that, but
        # any other piece would need Inductor at each restart, and be tuned again.
        own = {codegen.COORDINATE_DESCENT: False} if piece and _takes_plain_tensors(piece) else {}
        uses_templates = any(self._values.get(name) for name in codegen.TEMPLATE_SETTINGS)
        return codegen.settings({**own, **self._values}, not uses_templates, self._config.cpu_target)

    @contextmanager
    def session(self) -> Iterator[None]:
        if torch.cuda.is_initialized():
            codegen.start_triton_workers()
        elif toolchain.is_header_worthwhile():
            with self._settings(), suppress(codegen.NoCompiler):
                command = codegen.compiler_command()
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
        return supported.is_supported(node)

    def compile(self, request: CompileRequest) -> Pending:
        self._cancel_header_timer()
        with self._working_on(request.piece):
            config = self._config
            pending = _for_inference(request, config) or _for_gpu_training(request, config)
            pending = pending or _with_autograd(request, config, request.piece.module_without_meta(), may_load=True)
            if pending.builds or pending.kernel_libraries:
                pending.extensions = toolchain.extensions_in(codegen.compiler_command(), pending.kernel_libraries)
            return pending

    def compile_attention(self) -> Pending | None:
        """Build the attention kernel for use inside custom ops (`ServedOps`). None if there is no C++ compiler."""
        with self._settings(), suppress(codegen.NoCompiler):
            libraries = _libraries_for(frozenset(), Attention)  # the program's key would not cover an extension
            return Pending(Artifact(backend="inductor"), Lowered(graphs=[]), [], libraries, set())
        return None

    def start_matrix_kernels(self, arguments: Iterable[Any]) -> None:
        """Build our matmul kernels on the cores that a trace leaves idle, if an argument holds a CPU `nn.Linear`."""
        modules = (each for value in arguments if isinstance(value, nn.Module) for each in value.modules())
        linears = (each for each in modules if isinstance(each, nn.Linear))
        dtypes = {weight.dtype for each in linears for weight in each.parameters(recurse=False) if weight.is_cpu}
        if dtypes and toolchain.cores() > 1 and manager.tunes_kernels(self._config) and not torch.cuda.is_initialized():
            if torch.is_autocast_enabled("cpu"):
                dtypes = {torch.get_autocast_dtype("cpu")}
            with self._settings(), suppress(codegen.NoCompiler):
                _libraries_for(_extensions_for(dtypes, self._config), Gemm)

    def recomputations(self, request: CompileRequest) -> list[SaveOption]:
        with self._working_on(request.piece):
            return _save_options(request, self._config)

    @contextmanager
    def _working_on(self, piece: Piece) -> Iterator[None]:
        try:
            with self._settings(piece), piece.in_modes():
                yield
        except Exception as error:
            if codegen.needs_unknown_size(error):
                raise Uncompilable("Inductor needs a data-dependent size's value") from None
            if isinstance(error, MagiError):
                raise
            raise _explained(error) from error


def _explained(error: Exception) -> CompileError:
    if codegen.lacks_compiler(error):
        return CompileError(
            f"There is no working C++ compiler ({machine.wanted_compiler()} was tried), and CPU kernels need one. "
            "Install g++, set CXX to a compiler, use a cache built on a like machine, or set backend='eager'."
        )
    if codegen.is_inductors_bug(error):
        return BackendFault(f"Inductor failed on it ({str(error).splitlines()[0]})")
    cause = "\n".join(str(error).strip().splitlines()[:8])
    return CompileError(
        f"Inductor could not compile a piece: {type(error).__name__}: {cause}\nSet backend='eager' to run the same "
        "pieces uncompiled, or list the op at fault in pass_config.skip_ops."
    )


class _DeferredKernels:
    """Collects the C++ kernels that Inductor would build one by one, so that we can build them together."""

    def __init__(self) -> None:
        self.by_source: dict[str, GeneratedKernel] = {}  # by the digest of their source
        self.command: codegen.CompilerCommand | None = None

    def add(self, argument_types: Sequence[str], source: str) -> Callable[..., None]:
        self.command = self.command or codegen.compiler_command()
        name = source_digest(argument_types, source)
        key = digest(name, *self.command.flags)
        self.by_source[name] = GeneratedKernel(key, tuple(argument_types), source)
        return lambda *args: binaries.kernel(key)(*args)

    def key_of(self, name: str, argument_types: Sequence[str], source: str) -> str:
        """Return the key of the kernel with this source, and record its `name` in the wrapper, which `add` lacks."""
        known = source_digest(argument_types, source)
        self.by_source[known] = self.by_source[known]._replace(name=name)
        return self.by_source[known].key


class _Generated(NamedTuple):
    """The result of one run of Inductor, in which nothing has been built yet."""

    compiled: codegen.Compiled
    kernels: _DeferredKernels
    examples: shapes.Examples


def _generate(request: CompileRequest, module: torch.fx.GraphModule, is_serialisable: bool) -> _Generated:
    piece, examples, kernels = request.piece, request.new_examples(), _DeferredKernels()
    _hold_to_traced_layouts(module, piece)
    with repairs.repaired(piece.opaque_ops(), piece.touches_written_memory(), piece.rounds_on_purpose()):
        compiled = codegen.compile_module(module, examples, scratch.new_folder(), kernels.add, is_serialisable)
    return _Generated(compiled, kernels, examples)


def _hold_to_traced_layouts(module: torch.fx.GraphModule, piece: Piece) -> None:
    """Force the outputs into their traced layouts. Inductor follows an op's decomposition, whose layout may differ."""
    output = module.graph.find_nodes(op="output")[0]
    results, values = list(output.args[0]), list(map(nodes.value_of, piece.outputs))
    storages = Counter(map(shapes.storage_id, nodes.tensors_in([*piece.examples, *values])))
    with module.graph.inserting_before(output):
        for position, value in enumerate(values):
            is_unshared = shapes.is_plain_tensor(value) and storages[shapes.storage_id(value)] == 1
            if (
                is_unshared
                and not shapes.depends_on_data(value.shape)
                and len(order := eager_layouts.order_of(value)) > 1
            ):
                is_row_major = eager_layouts.has_row_major_strides(value)
                lay_out = eager_layouts.in_row_major_order if is_row_major else eager_layouts.laid_out
                results[position] = module.graph.call_function(lay_out, (results[position], order))
    output.args = (tuple(results),)
    module.recompile()


def _start_building(artifact: Artifact, lowered: Lowered, generated: _Generated, extensions: frozenset[str]) -> Pending:
    """Start building the piece's fused kernels, and the libraries that its call sites choose from."""
    on_cpu = [graph for graph in lowered.graphs if graph.gpu is None]  # a GPU's sites build their cubins on first need
    kinds = dict.fromkeys(site.kind for graph in on_cpu for site in graph.sites.values())
    libraries = _libraries_for(extensions, *(site_class(kind).operation for kind in kinds))
    kernels = generated.kernels
    builds = toolchain.build(kernels.command, list(kernels.by_source.values())) if kernels.command else []
    plans = {"plan of backward" if each.is_backward else "plan": printer.source(each) for each in lowered.graphs}
    artifact.texts = {**generated.compiled.sources(), **plans}
    custom_ops = set(map(library.qualified_name, generated.compiled.ops))
    lowered = lowered._replace(libraries=[keys for keys, _ in builds])
    return Pending(artifact, lowered, [future for _, future in builds], libraries, custom_ops)


def _extensions_for(dtypes: Collection[torch.dtype], config: CompileConfig) -> frozenset[str]:
    """The instruction sets that our kernels may be built with. Each one used rules out the CPUs that lack it."""
    usable = cpu.usable(config.cpu_target)
    needless = set() if torch.bfloat16 in dtypes else {"avx512bf16", "amx-bf16"}
    if "avx512f" in usable:  # the kernels then use the wider form, or none
        needless.add("avxvnni")
    return (usable & cpu.EXTENSIONS) - needless


def _libraries_for(extensions: frozenset[str], *operations: type) -> "dict[str, Future[bytes]]":
    builds = (toolchain.build_kernel_libraries(codegen.compiler_command(), each, extensions) for each in operations)
    return {name: build for each in builds for name, build in each.items()}


def _for_inference(request: CompileRequest, config: CompileConfig) -> Pending | None:
    """Compile an inference piece with our passes. None if it is another kind, or needs torch's loader."""
    piece = request.piece
    if not _is_inference(piece) or (device := _device_type(piece)) is None:
        return None
    if device == "cuda" and inductor_settings(config).get(codegen.COORDINATE_DESCENT):  # it would be compiled twice
        return None
    module = piece.module_without_meta(lambda graph: _run_passes(graph, config, device))
    extensions = _extensions_for({each.dtype for each in piece.tensors()}, config)
    if device == "cpu":  # so that they are built while Inductor runs
        _libraries_for(extensions, *site_ops.operations_in(module.graph))
    generated, artifact = _generate(request, module, is_serialisable=False), Artifact()
    try:
        graphs = _standalone_graphs(artifact, piece, generated, library_kinds=())
    except Unplannable:
        return None
    return _start_building(artifact, Lowered(graphs), generated, extensions)


def _standalone_graphs(
    artifact: Artifact, piece: Piece, generated: _Generated, library_kinds: Collection[str]
) -> list[LoweredGraph]:
    """Lower the piece's graphs to run with neither AOTAutograd nor Inductor, or raise `Unplannable`."""
    compiled = generated.compiled
    if not _takes_plain_tensors(piece):
        raise Unplannable("it takes a tensor subclass or an opaque object")
    if work := compiled.autograd_work(len(piece.examples), len(piece.outputs)):
        raise Unplannable(work)
    files: dict[str, bytes] = {}
    forward, *backward = (lower(each, generated.kernels.key_of, library_kinds, files) for each in compiled.wrappers)
    artifact.files.update(files)
    forward = forward._replace(written=compiled.written_inputs())
    if backward:  # it may be called under autocast even where forward was not
        return [each._replace(disables_autocast=True) for each in (forward, *backward)]
    tracks_grad = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in piece.examples)
    return [forward._replace(disables_autocast=bool(rerun.autocast_now()), disables_grad=tracks_grad)]


def _is_inference(piece: Piece) -> bool:
    return _takes_plain_tensors(piece) and not (piece.needs_grad and torch.is_grad_enabled())


def _device_type(piece: Piece) -> str | None:
    """The piece's type of device, if that is the CPU or a single CUDA GPU. Scalars on the host count as on the GPU."""
    if all(each.is_cpu for each in piece.tensors()):
        return "cpu"
    devices = {each.device for each in piece.tensors() if each.dim() or not each.is_cpu}
    return "cuda" if [device.type for device in devices] == ["cuda"] and not torch.version.hip else None


def _takes_plain_tensors(piece: Piece) -> bool:
    are_plain = all(shapes.is_plain_tensor(each) for each in piece.examples if isinstance(each, torch.Tensor))
    return are_plain and all(shapes.real_object(each) is None for each in piece.examples)


def _run_passes(graph: torch.fx.Graph, config: CompileConfig, device: str) -> None:
    if site_ops.may_have_sites(graph):
        manager.run(config, "inference", graph, device)
        gemm_nodes.lower(graph, config)


def _for_gpu_training(request: CompileRequest, config: CompileConfig) -> Pending | None:
    """Compile a GPU's training piece with sites for attention. None if it has no such site, or needs torch's loader."""
    piece, has_sites = request.piece, False
    # What a memory budget keeps is named in the graph as it was without sites.
    is_plain_training = _takes_plain_tensors(piece) and not _is_inference(piece) and piece.keep is None
    if not (is_plain_training and _device_type(piece) == "cuda" and manager.fuses_attention(config)):
        return None

    def rewrite(graph: torch.fx.Graph) -> None:
        nonlocal has_sites
        has_sites |= site_ops.has_plain_values(graph) and fused_attention.rewrite_for_training(graph)

    module = piece.module_without_meta(rewrite, of_checkpoints=rewrite)
    try:
        return _with_autograd(request, config, module, may_load=False) if has_sites else None
    except Unplannable:
        return None


def _with_autograd(
    request: CompileRequest, config: CompileConfig, module: torch.fx.GraphModule, may_load: bool
) -> Pending:
    """Compile through AOTAutograd. If the result cannot stand alone, use torch's loader or raise `Unplannable`."""
    piece = request.piece
    option: SaveOption | None = None
    read = set(range(len(piece.examples)))

    def choose_kept(joint: partition.Joint) -> list[Node] | None:
        nonlocal option, read
        graph, read = _priced(joint, piece, config), joint.inputs_read()
        option = min_cut.default_option(graph) if piece.keep is None else min_cut.named_option(graph, piece.keep)
        return None if option is None else min_cut.apply(graph, option)

    with partition.choosing(choose_kept):
        generated = _generate(request, module, is_serialisable=may_load)
    artifact, library_kinds = Artifact(), ["matmul"] if manager.tunes_kernels(config) else []
    if manager.fuses_attention(config):
        library_kinds += ["attention_forward", "attention_backward"]
    for kept in option.kept if option else ():
        artifact.kept.append(Saved(kept.what, generated.examples.formula(kept.size), kept.side, kept.position))
    try:
        lowered = Lowered(_standalone_graphs(artifact, piece, generated, library_kinds))
    except Unplannable as why:
        if not may_load:
            raise
        lowered = _for_torchs_loader(artifact, piece, generated, library_kinds, str(why))
    else:
        if convention := generated.compiled.convention():
            outputs = convention.differentiable
            flow = Flow(outputs, [sorted(fed & {ZEROS, *outputs}) for fed in piece.results_fed()])
            lowered = lowered._replace(training=Training(convention, flow, _recipe(piece, read, config)))
    lowered = lowered._replace(repeated_ops=list(option.repeated_ops if option else ()))
    return _start_building(
        artifact, lowered, generated, _extensions_for({each.dtype for each in piece.tensors()}, config)
    )


def _recipe(piece: Piece, read: set[int], config: CompileConfig) -> RerunRecipe:
    """Record how a double backward can rerun the piece op by op. `read` lists the inputs that affect its outputs."""
    effects, written = list(map(effects_of, piece.graph.nodes)), piece.written_inputs()
    opaque = [each for each in effects if each.is_opaque]
    ops = {op for each in opaque for op in each.ops if getattr(op, "namespace", None) not in ("aten", "prims")}
    once = sorted(set(map(library.qualified_name, ops)) - set(registry.op_kinds(config)))
    obstacle = ""
    if once or not all(each.ops for each in opaque):
        obstacle = f"it calls {once[0] if once else 'a kernel'}, which is not declared with is_repeatable=True"
    return RerunRecipe(
        obstacle,
        written,
        overwritten=sorted(read.intersection(written)),
        exposed=sorted(piece.positions(IS_EXPOSED) - piece.positions(IS_WEIGHT)),
        has_budget=budget.has_budget(config.recompute_config),
        random_ops=any(each.random_ops for each in effects),
        autocast=rerun.autocast_now(),
        attention=rerun.attention_now(),
    )


def _for_torchs_loader(
    artifact: Artifact, piece: Piece, generated: _Generated, library_kinds: Collection[str], reason: str
) -> Lowered:
    """Store the piece as AOTAutograd's cache entry, with plans to run in place of its CPU graphs' wrappers."""
    compiled, graphs = generated.compiled, []
    try:
        artifact.files[ENTRY_FILE] = compiled.serialise()
    except Exception as error:  # pickle raises whatever the object at fault raises
        artifact.live.append(compiled.function)
        artifact.notes.append(f"A piece is not cached, because torch cannot serialise it: {error}")
    else:
        for wrapper in (each for each in compiled.wrappers if each.gpu is None):
            try:
                graphs.append(lower(wrapper, generated.kernels.key_of, library_kinds, files=None))
            except Unplannable as why:
                reason = reason if str(why) in reason else f"{reason}, and {why}"
    kernels = {name: kernel.key for name, kernel in generated.kernels.by_source.items()}
    return Lowered(graphs, loader=TorchLoader(reason, kernels, _results_fed(piece)))


def _results_fed(piece: Piece) -> list[list[int]] | None:
    """List, for each tensor input, the positions in `[*outputs, *inputs]` that depend on it. None in inference."""
    is_tensor = [each is shapes.FLOAT_TENSOR or isinstance(each, torch.Tensor) for each in piece.examples]
    return list(map(sorted, itertools.compress(piece.results_fed(), is_tensor))) if piece.needs_grad else None


class _JointGraphSeen(BaseException):
    """Raised to end a compile once the joint graph has been seen, past the handlers that would wrap an error."""


def _save_options(request: CompileRequest, config: CompileConfig) -> list[SaveOption]:
    """Compile only as far as the joint graph, and list the choices of what forward could save for backward."""
    found: list[SaveOption] = []

    def stop(joint: partition.Joint) -> None:
        found.extend(min_cut.all_options(_priced(joint, request.piece, config)))
        raise _JointGraphSeen

    with suppress(_JointGraphSeen), partition.choosing(stop):
        _generate(request, request.piece.module_without_meta(), is_serialisable=True)
    return found


def _priced(joint: partition.Joint, piece: Piece, config: CompileConfig) -> min_cut.PricedGraph:
    weights, exposed = piece.positions(IS_WEIGHT), piece.positions(IS_EXPOSED)
    if budget.has_budget(config.recompute_config):  # backward may then read any weight again, as under a checkpoint
        exposed -= weights
    ends = min_cut.Ends(weights, piece.positions(IS_WRITTEN), exposed, piece.unsaved_outputs)
    return min_cut.priced(joint, ends, registry.op_kinds(config))
