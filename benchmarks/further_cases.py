"""Train and evaluate the further hard cases: `./dev bench further_cases.py [CASE ...] [--seeds 1 2 3]`."""

import sys

from support.further_cases import CASES
from support.hard_cases import main

if __name__ == "__main__":
    sys.exit(main(CASES))
