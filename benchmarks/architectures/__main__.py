"""`python benchmarks/architectures --help`"""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", KINETO_LOG_LEVEL="6")  # all are read on import

from architectures.command import main  # noqa: E402

sys.exit(main())
