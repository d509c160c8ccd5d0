"""The sweep over torch's ops and modules.

An entry has up to four batches: out of place and in place, in inference and with gradients. A batch is one trace, with
a case for each placement and layout, each on another sample. A case ends in one of these ways:

    agrees          compiled code ran, and all that can be seen of it is as in eager
    wrong, error    it differs from eager, or it raised where eager does not
    not captured    Dynamo cannot trace it, and a CaptureError says so
    op by op        it agrees, but the compiler declined to compile it
    no sample       torch has no sample of it that eager can run on a CPU
"""

import functools
import itertools
import random

import torch

from magi_compiler import explain, magi_compile
from magi_compiler.backends import EagerBackend, InductorBackend
from magi_compiler.comparison import numerics
from magi_compiler.errors import CaptureError
from sweep import placements
from sweep.cases import Case, observe, tensors_in
from sweep.catalogue import ENTRIES

# Only the form of these ops' results is defined. `max_unpool`'s samples write twice to one place.
UNDEFINED_VALUES = ("empty", "new_empty", "resize_", "resize_as_", "nn.functional.max_unpool")
UP_TO_SIGN = {"svd", "linalg.svd", "linalg.eig", "linalg.eigh", "svd_lowrank", "pca_lowrank"}
TRIES = 6  # samples for one case, until eager takes one

for _backend in (EagerBackend, InductorBackend):
    _backend.supports = placements.declining_the_left_out(_backend.supports)
_serial = itertools.count()


def names(options):
    return list(ENTRIES)


def check(name, options):
    results = []
    for in_place, with_gradients in itertools.product((False, True), repeat=2):
        cases = list(cases_of(name, options, with_gradients, in_place))
        for batch in [[case] for case in cases] if options.alone else filter(None, [cases]):
            results += check_batch(name, batch)
    return results or [{"case": "", "status": "no sample", "detail": ""}]


def cases_of(name, options, with_gradients, in_place):
    chooser = random.Random(f"{options.seed} {name} {with_gradients} {in_place}")
    torch.default_generator.manual_seed(options.seed)
    samples = ENTRIES[name].samples(getattr(torch, options.dtype), with_gradients, in_place)
    chooser.shuffle(samples)
    # A scalar or an empty tensor has only one layout.
    roomy = [each for each in samples if any(tensor.numel() > 1 for tensor in tensors_in(each.args))] or samples
    any_sample, roomy_sample = itertools.cycle(samples), itertools.cycle(reversed(roomy))
    strided = itertools.cycle(chooser.sample(["with gaps", "transposed"], 2))
    for placement in placements.PLACEMENTS * options.samples:
        for layout, source in (("as sampled", any_sample), (next(strided), roomy_sample)):
            tries = itertools.islice(source, min(TRIES, len(samples)))
            cases = (Case(each, placement, layout, with_gradients, in_place, name in UP_TO_SIGN) for each in tries)
            yield from itertools.islice(filter(eager_takes, cases), 1)


def eager_takes(case):
    try:
        observe(placements.placed, [case])
    except Exception:
        return False
    return True


def check_batch(name, cases):
    """An exception does not say which case raised it, so then each half of the batch is tried."""
    expected, expected_generator = observe(placements.placed, cases)
    # With a tag of its own, a trace need not be compared with those of the entries before it.
    target = magi_compile(placements.placed, model_tag=f"{name} {next(_serial)}")
    try:
        actual, generator = observe(target, cases)
    except Exception as error:
        status = "not captured" if isinstance(error, CaptureError) else "error"
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
    else:
        reference = functools.cache(lambda: in_float64(cases, expected_generator))
        found = {case: differences(name, case, actual[case], expected[case], reference) for case in cases}
        if not torch.equal(generator, expected_generator):
            for each in found.values():
                each.append("the batch leaves the generator in another state")
        usual = how_it_ran(explain(target))
        return [result(case, *(("wrong", "; ".join(found[case][:3])) if found[case] else usual)) for case in cases]
    if len(cases) == 1:
        return [result(cases[0], status, detail)]
    half = len(cases) // 2
    parts = check_batch(name, cases[:half]) + check_batch(name, cases[half:])
    if all(each["status"] == "agrees" for each in parts):
        parts.append(result(f"these together: {'; '.join(map(str, cases))}", status, detail))
    return parts


def result(case, status, detail):
    return {"case": str(case), "status": status, "detail": detail}


def how_it_ran(report):
    if report.eager_calls or not report.variants:
        return "error", f"The call ran eagerly. {' '.join(report.notes)}"
    if declined := [note for note in report.notes if "op by op" in note]:
        return "op by op", declined[0]
    if not any(step.op for step in report.variants[0].steps):
        return "error", "The graph was not cut, so the placements were not tried."
    return "agrees", " ".join(report.notes)


def in_float64(cases, expected_generator):
    """What eager gives without its rounding errors, or nothing if the same cases cannot be run so."""
    try:
        seen, generator = observe(placements.placed, cases, in_float64=True)
    except Exception:
        return {}
    return seen if torch.equal(generator, expected_generator) else {}


def differences(name, case, actual, expected, reference):
    found = []
    for path in {**expected, **actual}:
        mine, theirs = actual.get(path, "absent"), expected.get(path, "absent")
        if not (torch.is_tensor(mine) and torch.is_tensor(theirs)):
            text = plain_difference(mine, theirs)
        elif (text := numerics.form_difference(mine, theirs)) is None and not name.startswith(UNDEFINED_VALUES):
            text = value_difference(case, path, mine, theirs, reference)
        if text is not None:
            found.append(f"{path}: {text}")
    return found


def plain_difference(actual, expected):
    actual, expected = ("a tensor" if torch.is_tensor(each) else each for each in (actual, expected))
    if isinstance(actual, float) and isinstance(expected, float):
        return numerics.value_difference(torch.tensor(actual), torch.tensor(expected))
    is_same = type(actual) is type(expected) and actual == expected
    return None if is_same else f"{actual!r}, and eager's is {expected!r}"


def value_difference(case, path, actual, expected, reference):
    canonical = torch.abs if case.up_to_sign and path.startswith(("result", "read")) else lambda tensor: tensor
    actual, expected = canonical(actual), canonical(expected)
    if (text := numerics.value_difference(actual, expected)) is None:
        return None
    precise = reference().get(case, {}).get(path)
    references = [canonical(precise)] if torch.is_tensor(precise) else []
    floor = numerics.tolerance(expected.dtype) / 10  # samples are of the order of 1, and some results cancel to 0
    return None if numerics.is_within_noise(actual, expected, references, floor) else text
