"""Two steps of gradient accumulation through random transforms and checkpoints give eager's gradients.

PROPERTY_EXAMPLES sets how many programs must agree in a row, and PROPERTY_SEED the seed of the first.
"""

import itertools
import os
import tempfile

import pytest
from random_training import Unfit, check, draw_program

pytestmark = pytest.mark.filterwarnings("ignore")  # eager warns of checkpoints without gradients, and we of breaks


def run(examples):
    examples, reports = int(os.environ.get("PROPERTY_EXAMPLES", examples)), []
    for seed in itertools.count(int(os.environ.get("PROPERTY_SEED", 0))):
        program = draw_program(seed)
        try:
            with tempfile.TemporaryDirectory() as folder:
                report = check(program, folder)
        except Unfit:
            continue
        except Exception as error:
            raise AssertionError(f"seed {seed}: {program}".replace("\\n", "\n")) from error
        reports.append(report.unique_pieces > 0 and not report.eager_calls)
        if len(reports) == examples:
            break
    print(f"{examples} programs agree, up to seed {seed}. {sum(reports)} ran pieces, and no call eagerly.")
    assert 2 * sum(reports) > examples


def test_with_the_eager_backend():
    run(12)


@pytest.mark.slow
def test_with_inductor(inductor):
    run(5)
