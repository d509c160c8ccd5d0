"""`python tests/sweep --help`"""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # the tests' folder, as under pytest

from sweep.command import main  # noqa: E402

sys.exit(main())
