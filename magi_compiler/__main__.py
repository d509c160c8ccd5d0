import sys

from magi_compiler.cli import main

sys.exit(main())
