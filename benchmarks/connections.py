"""Sends thousands of requests at once, each on its own connection, and times /health throughout.

Further arguments go to the launcher.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from server import MODEL, request_at_once, serving


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--connections", type=int, default=2000)
    options, flags = parser.parse_known_args()
    # The load comes from another process, so that making it does not slow the timing.
    load = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with serving(*flags, model=options.model) as server, load:
        outcomes, waits_s = load.submit(request_at_once, server.url, options.connections), []
        while not outcomes.done():
            started_s = time.perf_counter()
            server.open("/health").close()
            waits_s.append(time.perf_counter() - started_s)
            time.sleep(0.02)
    print(f"Statuses: {dict(outcomes.result())}. The slowest of {len(waits_s)} /health took {max(waits_s):.3f} s.")


if __name__ == "__main__":
    main()
