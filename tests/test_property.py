"""Random models under random changes and restarts always give eager's answer."""

import os
import tempfile

import pytest
from hypothesis import HealthCheck, Phase, given, reject
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from random_models import CALLS, EVENTS, STEPS, EagerFails, check

from magi_compiler import switches

CALL = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CALLS.items()})
HISTORY = st.lists(st.tuples(st.sampled_from(EVENTS), st.none() | CALL), min_size=2, max_size=6)
LAYERS = st.lists(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=3), min_size=1, max_size=2)


def run(examples):
    @hypothesis_settings(
        max_examples=int(os.environ.get("PROPERTY_EXAMPLES", examples)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking takes minutes, as each step traces
        suppress_health_check=list(HealthCheck),
    )
    @given(LAYERS, st.integers(1, 3), CALL, HISTORY)
    def property_holds(layers, repeats, usual_call, history):
        history = [("nothing", usual_call), *((event, call or usual_call) for event, call in history)]
        with tempfile.TemporaryDirectory() as cache:
            try:
                check(layers * repeats, history, cache)
            except EagerFails:
                reject()

    property_holds()


def test_with_the_eager_backend():
    run(40)


@pytest.mark.slow
def test_with_inductor(inductor):
    run(12)


def test_the_check_fails_if_a_copy_runs_eagerly(cache):
    call = {name: values[0] for name, values in CALLS.items()}

    def history():
        yield "nothing", call
        with switches.disabled():
            yield "copy", call

    events = history()
    with pytest.raises(AssertionError, match="eager"):
        check([["linear"]], events, cache)
    events.close()
