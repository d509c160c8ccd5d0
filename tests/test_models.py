"""Unmodified models from Hugging Face. They download on first use."""

import pytest
from support import assert_fully_planned, is_hit

from magi_compiler._torch.versions import is_tested

SCRIPT = """
    import transformers
    exec(os.environ["MODEL"])
    magi_compile(model.eval(), dynamic_arg_dims=dims)
    with torch.no_grad():
        for size in eval(os.environ["SIZES"]):
            arguments = inputs(size)
            found, expected = model(**arguments), model.forward.original(**arguments)
            assert type(found) is type(expected) and list(found.keys()) == list(expected.keys())
            torch.testing.assert_close(found[0], expected[0], rtol=1e-3, atol=1e-3)
            for name, cache in expected.items():
                for index, layer in enumerate(getattr(cache, "layers", ())):
                    torch.testing.assert_close(found[name].layers[index].keys, layer.keys, rtol=1e-3, atol=1e-3)
    emit(model)
"""

TEXT = "\ndims = {'input_ids': 1}\ninputs = lambda n: {'input_ids': torch.randint(1000, (1, n))}"
SMOL = "model = transformers.AutoModelForCausalLM.from_pretrained('HuggingFaceTB/SmolLM2-135M-Instruct').float()"
MODELS = {
    "smol": SMOL + TEXT,
    "minilm": "model = transformers.AutoModel.from_pretrained('sentence-transformers/all-MiniLM-L6-v2')" + TEXT,
    "vit": """
model = transformers.AutoModelForImageClassification.from_pretrained('google/vit-base-patch16-224')
dims = {'pixel_values': 0}
inputs = lambda n: {'pixel_values': torch.randn(n % 3 + 2, 3, 224, 224)}""",
    "diffusers": """
import diffusers
model = diffusers.DiTTransformer2DModel(2, 16, in_channels=4, num_layers=3, sample_size=8, num_embeds_ada_norm=10)
dims = {'hidden_states': 0, 'timestep': 0, 'class_labels': 0}
inputs = lambda n: dict(hidden_states=torch.randn(n, 4, 8, 8), timestep=torch.arange(n),
                        class_labels=torch.arange(n) % 10)""",
}


@pytest.fixture
def app(project):
    project.write("main.py", SCRIPT)
    return project


@pytest.mark.parametrize(
    "name", ["minilm", *(pytest.param(n, marks=pytest.mark.slow) for n in ("smol", "vit", "diffusers"))]
)
def test_a_model_matches_eager_and_restarts(app, name):
    variables = {"MAGI_COMPILE_BACKEND": "inductor", "MODEL": MODELS[name]}
    cold = app.run(SIZES=[32, 7, 60], **variables)
    assert (cold["traces"], cold["eager_calls"], cold["notes"]) == (1, 0, []) and cold["unique_pieces"] < cold["pieces"]
    assert (cold["reused_layers"] > 0) == is_tested()
    assert_fully_planned(cold)
    assert is_hit(app.run(SIZES=[5, 32], **variables))


@pytest.mark.slow
def test_thirty_layers_make_no_more_pieces_than_two(app):
    shallow = app.run(SIZES=[8], MODEL=MODELS["smol"].replace("\ndims", "\nmodel.config.num_hidden_layers = 2\ndims"))
    deep = app.run(SIZES=[8], MODEL=MODELS["smol"])
    assert (shallow["pieces"], deep["pieces"]) == (4, 32) and deep["unique_pieces"] <= shallow["unique_pieces"]
