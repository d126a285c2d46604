"""`python -m fa_models` is the `fa-models` command."""

import sys

from .scripts.main import main

if __name__ == "__main__":
    sys.exit(main())
