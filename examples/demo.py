"""The same as `minormajor demo`, whose code is frontend/cli/demo.py."""

import sys

from minormajor.frontend.cli import main

sys.exit(main(["demo"]))
