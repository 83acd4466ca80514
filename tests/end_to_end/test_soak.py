import subprocess
import sys
from pathlib import Path


def test_a_short_soak_passes():
    """On the real model: a kill, a freeze, and a kill during the recovery. `make soak` is the long form."""
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    options = ["--seconds", "0", "--faults", "3", "--requests", "6", "--seed", "1"]
    result = subprocess.run([sys.executable, script, *options], stdout=subprocess.PIPE, text=True, check=True)
    assert "Passed" in result.stdout
