"""Settings of SandAI's MagiCompiler that this package lacks, and what to use in their place.

None of them changes what a model computes, so setting one is a warning and the program goes on.
"""

from magi_compiler.errors import ConfigError, warn

_FSDP_TUNING = (
    *("bucket_mode", "bucket_size_mib", "auto_bucket_overhead_ratio", "auto_bucket_launch_overhead_us", "memory_probe"),
    *("cost_mode", "comm_overlap_window_margin_ns", "comm_overlap_window_scale", "placement"),
    *("transport", "symm_min_shard_mib"),
)

# The remedy for each field, by the MagiCompiler class that has it.
_FIELDS = {
    "CompileConfig": {
        "custom_partitioner_fn": "Choose what backward keeps with recompute_config.",
        "cutlass_root": "Give Inductor's own CUTLASS settings in inductor_options.",
        "disable_graph_split": (
            "For one piece, set split_repeated_layers=False, leave splitting_ops empty, and register your ops "
            "without is_subgraph_boundary."
        ),
        "post_grad_pass": "Add a pass of your own with register_pass.",
        "topology_key": "Remove it: layouts, meshes and process groups are guarded, so topologies can share a cache.",
    },
    "FSDPConfig": dict.fromkeys(
        _FSDP_TUNING, "Remove it: with enable_fsdp, each weight is gathered by its process group, two pieces ahead."
    ),
    "PassConfig": {
        "enable_conv_channels_last": (
            "In inference, pass_config.channels_last is on by default. In training Inductor chooses the layout: use "
            "'layout_optimization' or 'force_layout_optimization' in inductor_options."
        ),
        "enable_mm_epilogue_fusion": (
            "On a GPU, use enable_inductor_max_autotune. On the CPU, pass_config.activation_fusion is on by default."
        ),
        "enable_nd_tiling_workaround": (
            "Use inductor_options={'triton.prefer_nd_tiling': True, 'triton.max_tiles': 3, "
            "'triton.tile_reductions': True}."
        ),
        "enable_sage_attn": "Register that attention with magi_register_custom_op, and call it in the model.",
    },
}
_DUMP = "Set MAGI_COMPILE_DUMP_DIR, or look at explain(target)."

# MagiCompiler's environment variables that stand for no field.
VARIABLES = {
    "MAGI_ENABLE_FX_GRAPH_VIZ": _DUMP,
    "MAGI_FX_GRAPH_VIZ_NODE_DESC": _DUMP,
    "MAGI_LOGGING_LEVEL": "Set the level of the logger 'magi_compiler'.",
    "MAGI_PATTERN_MATCH_DEBUG": "Set TORCHINDUCTOR_PATTERN_MATCH_DEBUG.",
}

_warned: set[str] = set()


class ForeignFieldError(ConfigError, AttributeError):
    """Raised on reading a field that only MagiCompiler has. It is an `AttributeError` too, so `hasattr` works."""


def remedy(owner: type, name: str) -> str | None:
    """Advice on what replaces a setting that only SandAI's MagiCompiler has. None for any other name."""
    return next((_FIELDS[cls.__name__].get(name) for cls in owner.__mro__ if cls.__name__ in _FIELDS), None)


def warn_ignored(given_as: str, instead: str) -> None:
    """Warn that a setting is ignored, once in a process, since the environment is read again for every target."""
    if given_as not in _warned:
        _warned.add(given_as)
        warn(f"{given_as} is a setting of SandAI's MagiCompiler, and is ignored here. {instead}")
