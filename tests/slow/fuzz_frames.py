"""Feeds hostile streams to the frame codec and an Exchange. It needs no engine.

python tests/slow/fuzz_frames.py --seconds 600
python tests/slow/fuzz_frames.py --seed 1234 --seconds 0    # that one stream again
"""

import argparse
import itertools
import random
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.fuzzing import fuzz_once


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=120, help="how long (default: 120)")
    parser.add_argument("--seed", type=int, help="the first stream's seed (default: random)")
    options = parser.parse_args()
    first = random.randrange(2**32) if options.seed is None else options.seed
    deadline, outcomes = time.monotonic() + options.seconds, Counter()
    for seed in itertools.count(first):
        try:
            outcomes[fuzz_once(seed)] += 1
        except Exception:
            traceback.print_exc()
            print(f"Fault. To see it again: --seed {seed} --seconds 0")
            return 1
        if time.monotonic() >= deadline:
            break
    print(
        f"No fault from seed {first}: {outcomes['read']:,} read, {outcomes['refused']:,} refused."
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
