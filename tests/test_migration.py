"""Settings as the users of SandAI's MagiCompiler give them."""

import shlex
import sys
import warnings

import pytest
from support import run

from magi_compiler import CompileConfig, MagiError, MagiWarning, OffloadPolicy
from magi_compiler.config import config_for_target, flags, magicompiler


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(flags, "_examined", set())
    monkeypatch.setattr(magicompiler, "_warned", set())


def said(patch=None):
    """The warnings from configuring two targets."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config_for_target(patch), config_for_target(patch)
    assert all(each.category is MagiWarning for each in caught)
    return [str(each.message) for each in caught]


def test_submodules_resolve_after_a_bare_import():
    code = """if True:
        import sys, magi_compiler
        assert not {"pydantic", "torch", "magi_compiler.config"} & set(sys.modules)
        assert magi_compiler.config.CompileConfig is magi_compiler.CompileConfig
        assert magi_compiler.errors.MagiError is magi_compiler.MagiError
        assert "torch" not in sys.modules and not hasattr(magi_compiler, "missing")
    """
    run(sys.executable, "-c", code)


def test_dotted_flags_take_effect_between_the_environment_and_a_patch(monkeypatch):
    line = (
        "--offload_config.model_cpu_offload clip.mp4 --seed 3 --offload_config.gpu_resident_weight_ratio 35% "
        "--offload-config.offload-policy=heuristic --pass_config.no-winograd --no-pass_config.channels_last "
        "--pass_config.skip_ops softmax --pass_config.skip_ops tanh --pass_config.shared_masks False "
        '--recompute_config {"custom_compute_sensitive_ops":["a::b"]} -- --pass_config.no-native_runner'
    )
    monkeypatch.setattr("sys.argv", ["entry.py", *line.split()])
    monkeypatch.setenv("MAGI_COMPILE_OFFLOAD_CONFIG__OFFLOAD_POLICY", "BASE")
    assert said() == []
    config = config_for_target(None)
    passes = config.pass_config
    assert list(vars(config.offload_config).values())[:3] == [True, 0.35, OffloadPolicy.HEURISTIC]
    assert (passes.winograd, passes.channels_last, passes.shared_masks, passes.native_runner) == (0, 0, 0, 1)
    assert (passes.skip_ops, config.recompute_config.custom_compute_sensitive_ops) == (["softmax", "tanh"], ["a::b"])
    assert config_for_target(lambda config: setattr(config.pass_config, "winograd", True)).pass_config.winograd


@pytest.mark.parametrize("value, cause", [("0,35", "cannot be '0,35'"), ("-1", "cannot be '-1'"), ("--x", "a value")])
def test_a_dotted_flag_with_a_bad_value_is_an_error(monkeypatch, value, cause):
    monkeypatch.setattr("sys.argv", ["entry.py", "--offload_config.gpu_resident_weight_ratio", value])
    with pytest.raises(MagiError, match=f"--offload_config.gpu_resident_weight_ratio .*{cause}"):
        CompileConfig()


def test_a_misspelt_dotted_flag_gives_one_warning(monkeypatch):
    monkeypatch.setattr("sys.argv", ["entry.py", "--offload_config.model_cpu_ofload"])
    (message,) = said()
    assert "Did you mean 'model_cpu_offload'" in message


def test_other_flags_give_one_warning_whose_variables_work(monkeypatch):
    line = "--disable_cache clip.mp4 --seed 3 --compile_sizes 8 --compile_sizes 16 --no-aot"
    monkeypatch.setattr("sys.argv", ["entry.py", *line.split()])
    (message,) = said()
    assert "--disable_cache" in message and "--seed" not in message
    assert not CompileConfig().disable_cache
    for assignment in shlex.split(message.partition("Set ")[2].partition(" in the environment")[0]):
        monkeypatch.setenv(*assignment.split("="))
    flags._examined.clear()
    assert said() == []
    config = CompileConfig()
    assert (config.compile_sizes, config.aot, config.disable_cache) == ([8, 16], False, True)


@pytest.mark.parametrize(
    "line", ["--backend nccl", "--compile_mode max-autotune", "--dump_dir out", "--backend eager", "--a.b 1 -- --"]
)
def test_a_programs_own_flags_and_those_already_in_effect_are_left_alone(monkeypatch, line):
    monkeypatch.setattr("sys.argv", ["entry.py", *line.split()])
    assert said() == []


@pytest.mark.parametrize(
    "path, remedy",
    [
        ("pass_config.enable_sage_attn", "magi_register_custom_op"),
        ("pass_config.enable_conv_channels_last", "layout_optimization"),
        ("pass_config.enable_nd_tiling_workaround", "triton.prefer_nd_tiling"),
        ("pass_config.enable_mm_epilogue_fusion", "enable_inductor_max_autotune"),
        ("disable_graph_split", "split_repeated_layers"),
        ("cutlass_root", "inductor_options"),
        ("post_grad_pass", "register_pass"),
        ("custom_partitioner_fn", "recompute_config"),
        ("fsdp_config.bucket_mode", "enable_fsdp"),
    ],
)
@pytest.mark.parametrize("way", ["attribute", "keyword", "copy", "variable", "flag"])
def test_a_field_that_we_lack_says_what_to_use(monkeypatch, path, remedy, way):
    group, _, name = path.rpartition(".")

    def patch(config):
        owner = getattr(config, group) if group else config
        assert not hasattr(owner, name)
        with pytest.raises(MagiError, match=remedy):
            getattr(owner, name)
        if way == "attribute":
            setattr(owner, name, True)
        elif way == "keyword":
            return CompileConfig(**{group: type(owner)(**{name: True})} if group else {name: True})
        elif way == "copy":
            return config.model_copy(update={group: {name: True}} if group else {name: True})

    if way == "variable":
        monkeypatch.setenv(f"MAGI_COMPILE_{path.upper().replace('.', '__')}", "1")
    elif way == "flag":
        monkeypatch.setattr("sys.argv", ["entry.py", f"--{path}"])
    (message,) = said(patch)
    assert name in message.lower() and remedy in message
    assert config_for_target(patch).model_dump() == CompileConfig().model_dump()


@pytest.mark.parametrize(
    "variable, remedy",
    [
        ("MAGI_COMPILE_FSDP_CONFIG__COST_MODE", "enable_fsdp"),
        ("MAGI_COMPILE_TOPOLOGY_KEY", "guarded"),
        ("MAGI_ENABLE_FX_GRAPH_VIZ", "MAGI_COMPILE_DUMP_DIR"),
    ],
)
def test_other_variables(monkeypatch, variable, remedy):
    monkeypatch.setenv(variable, "1")
    (message,) = said()
    assert variable in message and remedy in message


def test_a_group_may_be_given_as_json(monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_OFFLOAD_CONFIG", '{"model_cpu_offload": true, "offload_policy": "BASE"}')
    monkeypatch.setenv("MAGI_COMPILE_OFFLOAD_CONFIG__OFFLOAD_POLICY", "heuristic")
    offload = CompileConfig().offload_config
    assert offload.model_cpu_offload and offload.offload_policy is OffloadPolicy.HEURISTIC
    monkeypatch.setenv("MAGI_COMPILE_OFFLOAD_CONFIG", "1")
    with pytest.raises(MagiError, match="MAGI_COMPILE_OFFLOAD_CONFIG cannot be '1'"):
        CompileConfig()
