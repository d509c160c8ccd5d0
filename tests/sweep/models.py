"""The sweep over random models. They are the property test's, with short histories, so that Inductor can take many."""

import functools
import os
import random

from random_models import CALLS, EVENTS, STEPS, EagerFails
from random_models import check as check_model


def names(options):
    return [f"model {number}" for number in range(options.count)]


@functools.cache
def distinct_models(seed, count):
    """One layer, sometimes repeated, since each distinct piece costs a build. A larger count has these first."""
    chooser, found = random.Random(seed), {}
    while len(found) < count:
        layers = [chooser.choices(list(STEPS), k=chooser.choice([1, 2, 2, 2, 3]))] * chooser.choice([1, 2, 4])
        found[str(layers)] = layers
    return list(found.values())


def history_from(chooser):
    """A call and then a restart, which costs no compile. One model in ten also meets a change and another call."""
    first, second = ({name: chooser.choice(values) for name, values in CALLS.items()} for _ in range(2))
    change = (chooser.choice(EVENTS), chooser.choice([first, second]))
    return [("nothing", first), ("restart", first), *([change] if chooser.random() < 0.1 else [])]


def check(name, options):
    layers = distinct_models(options.seed, options.count)[int(name.split()[1])]
    chooser = random.Random(f"{options.seed} {name}")
    for _ in range(10):  # eager may refuse one call of a model, and take another
        history = history_from(chooser)
        found = {"case": f"check({layers}, {history}, cache)", "status": "agrees", "detail": ""}
        try:
            check_model(layers, history, os.environ["MAGI_COMPILE_CACHE_ROOT_DIR"], tag=name)
        except EagerFails:
            continue
        except Exception as error:
            found["status"] = "wrong" if isinstance(error, AssertionError) else "error"
            found["detail"] = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        return [found]
    return [{**found, "status": "no sample"}]
