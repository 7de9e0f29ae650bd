import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.full
@pytest.mark.parametrize("folder", ["benchmarks", "scripts"])
def test_no_script_hides_a_package_that_training_looks_for(folder):
    """A script's folder comes first on the path, and transformers takes any `kernels` there for its own."""
    command = [sys.executable, "-c", "import rlvr_lab.training.trainer"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[1] / folder, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-500:]
