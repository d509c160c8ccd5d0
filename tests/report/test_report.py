"""explain, its HTML page, and the dump."""

import gc
import html.parser
import json
import re
import weakref

import pytest
import torch
from support import Stack, settings
from torch import Tensor

from magi_compiler import MagiWarning, compile, explain, magi_compile


def used(**options):
    model = magi_compile(Stack(width=64, boundary=True), **options)
    with torch.no_grad():
        model(torch.randn(4, 64))
    return model


def test_the_report_is_the_same_after_a_warm_start(inductor):
    cold, warm = explain(used()), explain(used())
    assert (cold.traces, warm.traces, warm.cache_hits) == (1, 0, 1)
    assert cold.variants == warm.variants and cold.kernels == warm.kernels != {}
    (variant,) = warm.variants
    assert variant.reason == cold.reasons[0] and variant.mode == "cpu, no_grad"
    assert (variant.inputs, variant.dynamic_dims) == ({"x": "float32[*, 64]"}, {"x": [0]})
    assert [(step.piece, step.op, step.where, step.why) for step in variant.steps[:4]] == [
        (1, None, "layers.0", "the start of the graph"),
        (None, "support::wave", "layers.0", "a boundary op"),
        (2, None, "layers.0", "after support::wave"),
        (1, None, "layers.1", "a repeat of a layer begins or ends here"),
    ]
    assert [piece.calls for piece in variant.pieces] == [3, 3, 1]
    assert "tanh" in variant.pieces[0].texts["graph"] and "def call" in variant.pieces[0].texts["generated code"]
    assert {"tracing", "compiling"} <= cold.seconds.keys() and [stage.name for stage in warm.timeline] == ["loading"]
    assert "piece 1, 2 ops, in layers.0 and 2 more" in str(warm)
    assert json.loads(warm.to_json())["variants"][0]["pieces"][0]["calls"] == 3


def test_a_miss_without_a_trace_is_explained():
    used()
    model = used(config_patch=settings(compile_on_miss=False))
    with torch.no_grad():
        model.double()(torch.randn(4, 64).double())
    assert explain(model).misses == ["x.dtype: float32 -> float64"] and "miss: x.dtype" in str(explain(model))


def test_a_miss_names_the_size_that_changed_and_not_a_stride_that_follows_from_it():
    compiled = compile(lambda x: x + torch.tensor(list(range(x.shape[1])))[:, None], dynamic=True)
    for frames in (3, 5):
        compiled(torch.ones(2, frames, 4))
    assert explain(compiled).reasons[1].endswith("x.size(1) is 5")


def test_all_live_targets_by_qualified_name():
    @magi_compile
    def function(x: Tensor):
        return x + 1

    gc.collect()
    before = explain().keys()
    assert f"{__name__}.test_all_live_targets_by_qualified_name.<locals>.function" in before
    models = [used(), used()]
    reports = explain()
    assert len(new := reports.keys() - before) == 2 and all(name.startswith("support.Stack.forward") for name in new)
    assert "support.Stack.forward" in str(reports) and "Variant 1" in reports.to_html()
    alive = weakref.ref(models[0].head.weight)
    del models
    gc.collect()
    assert alive() is None and explain().keys() == before


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_escapes_names(tmp_path):
    nasty = '<script src="x">"&'
    function = magi_compile(lambda batch: batch[nasty].sin() + 1, model_tag=nasty)
    function({nasty: torch.ones(2)})
    function({nasty: torch.ones(2).double()})
    text = explain(function).to_html(tmp_path / "report.html")
    page = Page(text)
    assert (tmp_path / "report.html").read_text() == text
    assert not page.tags & {"script", "link", "img", "iframe"} and page.text.count(nasty) >= 4
    links = [value for name, value in page.attributes if name in ("href", "src")]
    assert links and all(("id", link.removeprefix("#")) in page.attributes for link in links)
    assert all(words in page.text for words in ("Timeline", "Variant 2", ".sin()", "float32 -> float64"))


def test_the_dump(tmp_path, inductor):
    for start in ("cold", "warm"):
        used(model_tag="../out", config_patch=settings(dump_dir=tmp_path / start))
        files = {path.name: path.read_text() for path in (tmp_path / start).glob("*/*/*")}
        assert (
            len(files) == 10 and "support::wave" in files["glue.py"] and "def call" in files["piece1_generated_code.py"]
        )
    (tmp_path / "file").touch()
    with pytest.warns(MagiWarning, match="dump cannot be written"):
        used(model_tag="../out", config_patch=settings(dump_dir=tmp_path / "file"))


LONG = "word " * 60
KEYS = dict.fromkeys("abcdef", 1)


@pytest.mark.parametrize(
    "old, new, reason",
    [
        (f"{LONG}red {LONG}", f"{LONG}blue {LONG}", r"value: \.{3}( word)+ red (word )+\.{3} -> .* word blue word .*"),
        ("x" * 200 + "1", "x" * 200 + "2", r"value: \.{3}x+1' -> \.{3}x+2'"),
        ("a" * 200, "b" * 200, r"value: 'a+\.{3}' -> 'b+\.{3}'"),
        (KEYS, {**KEYS, "g": 1}, r"keys of value: \(\.{3}\) -> \(\.{3}, 'g'\)"),
    ],
    ids=["middle", "end", "all", "keys"],
)
def test_a_long_reason_shows_the_part_that_differs(old, new, reason):
    function = magi_compile(lambda x, value: x + len("".join(value)))
    for value in (old, new):
        function(torch.ones(2), value)
    assert re.fullmatch(reason, explain(function).reasons[-1])
