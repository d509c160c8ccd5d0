import functools
import pickle

import pytest

from magi_compiler import CompileConfig, CompileMode, MagiError, MagiWarning, get_compile_config, magi_compile
from magi_compiler.config import config_for_target


def test_order_of_precedence(monkeypatch):
    assert config_for_target(None).max_variants == 32
    monkeypatch.setenv("MAGI_COMPILE_MAX_VARIANTS", "5")
    assert config_for_target(None).max_variants == 5
    get_compile_config().max_variants = 6
    monkeypatch.setenv("MAGI_COMPILE_MAX_VARIANTS", "9")
    assert config_for_target(None).max_variants == 6
    assert config_for_target(lambda config: config.model_copy(update={"max_variants": 7})).max_variants == 7


def test_a_patch_cannot_reach_the_global_settings():
    patched = config_for_target(lambda config: config.splitting_ops.append("aten::sin"))
    assert patched.splitting_ops == ["aten::sin"] and get_compile_config().splitting_ops == []


@pytest.mark.parametrize(
    "field, text, expected",
    [
        ("compile_mode", " none ", CompileMode.NONE),
        ("compile_mode", "Torch-Compile", CompileMode.TORCH_COMPILE),
        ("splitting_ops", "a::b, c::d,", ["a::b", "c::d"]),
        ("splitting_ops", '["a::b"]', ["a::b"]),
        ("disable_cache", "Yes", True),
        ("disable_cache", "", False),
        ("cache_max_bytes", "2 GiB", 2**31),
        ("cache_max_bytes", "1000", 1000),
        ("cache_max_bytes", "10_000_000", 10**7),
        ("cache_max_bytes", "1.5Gi", 3 * 2**29),
        ("cache_max_bytes", ".5g", 5 * 10**8),
        ("compile_sizes", "0,1, 1024", [0, 1, 1024]),
        ("inductor_options", '{"unroll_reductions_threshold": 4}', {"unroll_reductions_threshold": 4}),
        ("inductor_options", "max-autotune", "max-autotune"),
    ],
)
def test_environment(monkeypatch, field, text, expected):
    monkeypatch.setenv(f"MAGI_COMPILE_{field.upper()}", text)
    assert getattr(CompileConfig(), field) == expected


def test_the_cache_folder_is_made_absolute(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert CompileConfig(cache_root_dir="~/a").cache_root_dir == CompileConfig(cache_root_dir="a").cache_root_dir
    monkeypatch.delenv("MAGI_COMPILE_CACHE_ROOT_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert str(CompileConfig().cache_root_dir) == "/somewhere/magi_compiler"


@pytest.mark.parametrize(
    "action, message",
    [
        (lambda: CompileConfig(bakend="eager"), "Did you mean 'backend'"),
        (lambda: setattr(get_compile_config(), "max_variant", 3), "Did you mean 'max_variants'"),
        (lambda: setattr(get_compile_config(), "max_variants", 0), "max_variants cannot be 0"),
        (lambda: setattr(get_compile_config(), "compile_mode", "fast"), "MAGI_COMPILE.*TORCH_COMPILE"),
        (lambda: setattr(get_compile_config(), "inductor_options", "fast"), "max-autotune"),
        (lambda: config_for_target(lambda config: config.model_copy(update={"bakend": 1})), "Did you mean"),
        (lambda: config_for_target(lambda config: 3), "Return the CompileConfig"),
        (lambda: magi_compile(lambda: 0, config_patch=lambda c: setattr(c, "backend", "inducter")), "'inductor'"),
    ],
)
def test_bad_settings(action, message):
    with pytest.raises(MagiError, match=message):
        action()
    assert get_compile_config().max_variants == 32


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("MAX_VARIANTS", "many", "MAGI_COMPILE_MAX_VARIANTS cannot be 'many'"),
        ("SPLITTING_OPS", "[oops", "MAGI_COMPILE_SPLITTING_OPS cannot be"),
        ("BAKEND", "eager", "MAGI_COMPILE_BAKEND names no setting. Did you mean 'backend'"),
        ("BACKEND__NAME", "eager", "backend has no fields"),
    ],
)
def test_bad_variables(monkeypatch, name, text, message):
    monkeypatch.setenv(f"MAGI_COMPILE_{name}", text)
    with pytest.raises(MagiError, match=message):
        CompileConfig()


MISTYPED = {
    "cache_max_bytes": ["1,5GB", "10,000,000", "10.000", "10.000.000", "10 000", "1 500MB", "2GB free", "2GB;", "1e9"],
    "recompute_config.memory_budget_bytes": ["1,5GB", "1.5", "2*1024", "1/2GB", "1GB 500MB", "-1"],
    "recompute_config.memory_budget": ["0,3", "30", "30,5%", "30%%", "nan", "nan%", "1/2"],
    "max_variants": ["1.000", "1,000", "1k", "2.5"],
    "compile_sizes": ["1,024", "1,000", "1.000", "8 16", "8;16", "8-16"],
    "pass_config.skip_passes": ["a;b", "'a','b'", "(a, b)", "['a']"],
    "log_shapes": ["x y", "x;y", '"true"'],
    "cache_root_dir": ['"/data/cache"', "$HOME/cache"],
    "disable_cache": ["yes please", "2"],
}


@pytest.mark.parametrize("path", MISTYPED)
def test_text_that_could_be_misread_is_an_error(path, monkeypatch):
    *groups, name = path.split(".")
    variable = f"MAGI_COMPILE_{path.upper().replace('.', '__')}"
    for text in MISTYPED[path]:
        owner = functools.reduce(getattr, groups, CompileConfig())
        with pytest.raises(MagiError, match=f"{name} cannot be"):
            setattr(owner, name, text)
        with monkeypatch.context() as patch, pytest.raises(MagiError, match=f"{variable} cannot be"):
            patch.setenv(variable, text)
            CompileConfig()


def test_a_foreign_variable_only_warns(monkeypatch):
    monkeypatch.setenv("MAGI_COMPILE_QUUX", "1")
    with pytest.warns(MagiWarning, match="MAGI_COMPILE_QUUX"):
        CompileConfig()


def test_argv_is_not_read(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--max_variants", "3", "--help"])
    with pytest.warns(MagiWarning, match="MAGI_COMPILE_MAX_VARIANTS=3"):
        assert CompileConfig().max_variants == 32


@pytest.mark.parametrize("setting", [{"assert_cache_hit": True}, {"compile_on_miss": False}])
def test_the_cache_settings_go_with_graph_breaks(setting):
    config = config_for_target(lambda config: config.model_copy(update={"fullgraph": False, **setting}))
    assert config.fullgraph is False and setting.items() <= vars(config).items()


def test_numbers_of_other_types_are_in_the_key():
    from magi_compiler.cache.ingredients import piece_ingredients

    class Size(int):
        pass

    budgets = [CompileConfig(recompute_config={"memory_budget_bytes": size}) for size in (1, 2)]
    options = [CompileConfig(inductor_options={"unroll_reductions_threshold": Size(size)}) for size in (1, 2)]
    assert len({str(piece_ingredients(config)) for config in budgets + options}) == 4


def test_a_named_pass_of_inductors_is_in_the_key_by_its_behaviour():
    from magi_compiler.cache.ingredients import piece_ingredients

    class Rewrite:
        name = "rewrite"

        def __init__(self, version):
            self.uuid = lambda: version

    configs = [CompileConfig(inductor_options={"post_grad_custom_post_pass": Rewrite(each)}) for each in (1, 2, 1)]
    first, changed, same = map(piece_ingredients, configs)
    assert first == same != changed


def test_settings_that_were_pickled_before_a_field_existed():
    config = CompileConfig(pass_config={"matrix_kernels": False})
    del vars(config.pass_config)["winograd"]
    loaded = pickle.loads(pickle.dumps(config))
    assert loaded.pass_config.winograd and not loaded.pass_config.matrix_kernels
