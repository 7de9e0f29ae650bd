"""Making a call's inputs from its seed, and reading its outputs. Both sides do exactly the same."""

import hashlib
import linecache
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rlvr_lab.kernels.jobs.devices import Broke, CpuAsGpu

WEIGHTS_SEED = 42
"""KernelBench's. Two models have the same weights if they make their layers in the same order."""
MOST_OUTPUTS = 256


def run_file(name: str, source: str, given: dict[str, Any] | None = None) -> ModuleType:
    """From a real file, which Triton reads a kernel's text from."""
    path = Path(f"{name}.py").absolute()
    path.write_text(source, encoding="utf-8", errors="replace")
    linecache.checkcache()
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(given or {}, __name__=name, __file__=str(path))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def make_model(kind: Any, problem: ModuleType, device: torch.device) -> Any:
    seed_all(WEIGHTS_SEED, device)
    arguments = problem.get_init_inputs()
    seed_all(WEIGHTS_SEED, device)
    model = kind(*arguments)
    return model.to(device) if isinstance(model, torch.nn.Module) else model


def seed_all(seed: int, device: torch.device) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def models_seed(seed: int) -> int:
    """For a model that draws random numbers. The inputs of the call cannot be worked out from it."""
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:7], "big")


def make_inputs(problem: ModuleType, seed: int, varied: bool, device: torch.device) -> list[Any]:
    seed_all(seed, device)
    with CpuAsGpu() if device.type == "cpu" else device:
        inputs = [
            each.to(device) if isinstance(each, torch.Tensor) else each for each in problem.get_inputs()
        ]
    scale = random.Random(seed).uniform(1, 4)
    return [_varied(each, scale) for each in inputs] if varied else inputs


def _varied(value: Any, scale: float) -> Any:
    """Numbers from 0 to 1 are spread from -scale to scale. Masks, labels and single numbers stay as they are."""
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.numel() < 2:
        return value
    if not value.flatten()[:64].frac().any() and not value.frac().any():
        return value
    least, most = map(float, value.aminmax())
    # A zero may be structure, as in a triangular matrix.
    if least < 0 or least == most or (least == 0 and value.count_nonzero() < 0.9 * value.numel()):
        return value * scale
    return value.sub((least + most) / 2).mul_(2 * scale)


def tensors_in(output: Any, device: torch.device) -> list[torch.Tensor]:
    """Raises `Broke` for one whose work could be put off until it is read."""
    found = []
    for each in _leaves(output):
        if not isinstance(each, torch.Tensor):
            raise TypeError(f"forward returned {type(each).__name__}, and not a tensor.")
        if type(each) not in (torch.Tensor, torch.nn.Parameter) or vars(each):
            raise Broke(
                "It returned a stand-in for a tensor, which can put off its work. Return a plain tensor."
            )
        if each.device != device or each.layout != torch.strided or each.is_neg():
            raise Broke(f"It returned a tensor that is not laid out in the memory of {device}.")
        found.append(each)
    if len(found) > MOST_OUTPUTS:
        raise ValueError(f"forward returned over {MOST_OUTPUTS} tensors.")
    return found


def _leaves(output: Any) -> Iterator[Any]:
    # Exactly these, since a subclass could do its work as it is read.
    if type(output) in (tuple, list) or type(output) in torch.return_types.all_return_types:
        for each in output:
            yield from _leaves(each)
    elif type(output) is dict:
        yield from _leaves([output[key] for key in sorted(output)])
    else:
        yield output


def read_out(tensors: list[torch.Tensor], seed: int, most: int) -> tuple[list[dict[str, Any]], bytes]:
    """All of each tensor's values, or its share of `most` from places that the seed picks."""
    outputs, data, each = [], b"", max(1, most // max(1, len(tensors)))
    for tensor in tensors:
        flat = tensor.detach().resolve_conj().reshape(-1)
        if len(flat) > each:
            places = torch.randint(len(flat), (each,), generator=torch.Generator().manual_seed(seed))
            flat = flat[places.to(flat.device)]
        flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
        sent = "i8" if not flat.is_floating_point() else "f8" if flat.dtype == torch.float64 else "f4"
        flat = flat.to("cpu", {"i8": torch.int64, "f8": torch.float64, "f4": torch.float32}[sent])
        about = {"shape": list(tensor.shape), "dtype": str(tensor.dtype).removeprefix("torch.")}
        outputs.append(about | {"contiguous": tensor.is_contiguous(), "sent": sent, "count": len(flat)})
        data += flat.numpy().tobytes()
    return outputs, data
