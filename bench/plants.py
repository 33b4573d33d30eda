"""Shows that `quorlite chaos sim` catches every planted bug, unguided, within 50 seeds."""

import logging
import sys

from quorlite.chaos.plants import PLANTS
from quorlite.chaos.seeded.run import run_seed

SEEDS = range(50)


def main() -> None:
    logging.disable()
    missed = False
    for plant in PLANTS:
        verdicts = (run_seed(seed, plant) for seed in SEEDS)
        caught = next((verdict for verdict in verdicts if verdict.violation), None)
        if caught and caught.violation:
            print(f"{plant}: seed {caught.seed}. {caught.violation.splitlines()[0][:120]}")
        else:
            print(f"{plant}: MISSED")
            missed = True
    sys.exit(missed)


if __name__ == "__main__":
    main()
