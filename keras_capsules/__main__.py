"""`python -m keras_capsules`, the same as the `keras-capsules` command."""

import sys

from _keras_capsules_launcher import main

if __name__ == "__main__":
    sys.exit(main())
