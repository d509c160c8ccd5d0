"""Random functions with graph breaks give eager's results, side effects, exceptions and lifetimes."""

import os

import random_functions
from random_functions import check

from magi_compiler import get_compile_config


def test_random_functions_with_breaks(tmp_path):
    get_compile_config().fullgraph = get_compile_config().check_pieces = False
    first, count = int(os.environ.get("PROPERTY_SEED", 0)), int(os.environ.get("PROPERTY_EXAMPLES", 12))
    reports = [check(seed, tmp_path) for seed in range(first, first + count)]
    assert sum(report.traces for report in reports) > count


def test_the_check_sees_an_object_that_lives_too_long():
    def function(kept):
        kept.append(random_functions.watch(random_functions.Plain(None)))
        return [random_functions.probe()]

    kept = []
    assert random_functions.outcome(function, kept) != random_functions.outcome(lambda: function([]))
