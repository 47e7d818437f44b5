"""`python -m asynctriton`."""

import sys

from asynctriton.cli import main

if __name__ == "__main__":
    sys.exit(main())
