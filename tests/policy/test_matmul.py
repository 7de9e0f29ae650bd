import os
import subprocess
import sys

import pytest

from rlvr_lab.policy import matmul

ERROR = """
import torch
from rlvr_lab.policy import matmul
torch.manual_seed(0)
a, b = torch.randn(64, 512), torch.randn(512, 256)
truth = a.double() @ b.double()
print(matmul._AVOID_MKL, float((matmul.matmul(a, b) - truth).norm() / truth.norm()))
"""


@pytest.mark.parametrize("mode", ["STRICT", "BF16"])
def test_products_are_rounded_only_when_the_user_allows_it(mode):
    environment = os.environ | {"ONEDNN_DEFAULT_FPMATH_MODE": mode}
    said = subprocess.check_output([sys.executable, "-c", ERROR], env=environment, text=True)
    to_onednn, error = said.split()
    assert to_onednn == str(matmul._X86 and (mode == "BF16" or matmul._WIDE_AMD))
    assert float(error) < (1e-2 if mode == "BF16" else 1e-5)
