"""What users stored with a release must open in every later one. Never change the files under released/."""

import json
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from released_models import Branching, Plain, make, make_others
from support import close, compiled_only

from magi_compiler import MagiWarning, __version__, explain
from magi_compiler.cache.inventory import Inventory
from magi_compiler.cache.store import Store
from magi_compiler.cli import main

RELEASES = sorted((Path(__file__).parent / "released").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_this_release_has_stored_its_own():
    assert __version__ in [folder.name for folder in RELEASES], "run python tests/store_release.py"


@each_release
def test_pickled_modules(release):
    modules = pickle.loads((release / "modules.pickle").read_bytes())
    x = torch.arange(12.0).view(3, 4)
    for name, fresh in make().items():
        close(modules[name](x), getattr(fresh, "forward", fresh).original(x))
        report = compiled_only(modules[name])
        assert report.tag == name and report.variants[0].dynamic_dims == {"x": [0]}
        assert report.variants[0].steps[1].why == "it is in skip_ops"


@pytest.mark.filterwarnings("ignore:.*has no effect on cpu tensors")
@each_release
def test_pickled_methods_and_an_offloaded_module(release):
    found = pickle.loads((release / "others.pickle").read_bytes())
    x = torch.arange(12.0).view(3, 4)
    for name, fresh in make_others().items():
        close(found[name](x), getattr(fresh, "forward", fresh).original(x))
        assert compiled_only(found[name]).variants[0].steps[1].why == "it is in skip_ops"
    offloaded = found["offloaded"].double()
    assert offloaded.gain.dtype == torch.float64 and type(vars(offloaded)["_apply"]).__name__ == "KeepOnHost"
    assert any("model_cpu_offload" in note for note in explain(offloaded).notes)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_pickled_module_with_a_graph_break_and_a_second_method(release):
    model, x = pickle.loads((release / "parts.pickle").read_bytes()), torch.arange(12.0).view(3, 4)
    close((model(x), model.encode(x)), (Branching()(x), Branching().encode(x)))
    report, config = explain(model), model.forward.target.config
    assert (report.tag, len(report.breaks), report.eager_calls) == ("parts", 1, 0) and report.unique_pieces
    assert (config.reuse_layer_traces, config.offload_config.gpu_resident_weight_bytes) == (False, 8 * 10**9)


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_a_pickled_module_whose_other_methods_have_stand_ins(release):
    stored, x = (release / "stand_ins.pickle").read_bytes(), torch.arange(12.0).view(3, 4)
    assert all(name in stored for name in (b"Watcher", b"FirstStep", b"MaskKeeper"))
    model = pickle.loads(stored)
    with pytest.warns(MagiWarning, match="ManyWays.score ran uncompiled"):
        close(model.score(x), x * model.gain)
    close(model.training_step(x), Plain()(x))
    compiled_only(model.layer, traces=1)
    assert model.prepare_inputs_for_generation(x, step=1) == {"tokens": x, "step": 1}


@each_release
def test_a_bundle_imports_and_is_an_explained_miss_elsewhere(release, cache):
    index = json.loads((release / "index.json").read_text())
    with zipfile.ZipFile(release / "cache.bundle") as bundle:
        assert json.loads(bundle.read("index.json")) == index
    assert main(["cache", "import", str(release / "cache.bundle")]) == 0
    found = Inventory(Store(cache))
    assert sorted(found.files) == sorted(index["entries"]) and found.problems() == {} and not found.incomplete()
    model, x = make()["instance"], torch.ones(3, 4)
    close(model(x), model.forward.original(x))
    report = explain(model)
    assert report.notes == [] and (report.cache_hits == 1 or " -> " in report.reasons[0])
