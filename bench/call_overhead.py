"""The host's time for a loss too small to take any: what fusel.torch costs for each call.

fusel-bench's "tiny loss" is the same call from C++.
"""

import argparse
import timeit
from collections.abc import Callable

import torch

from fusel.torch import cross_entropy


def microseconds(work: Callable[[], object]) -> float:
    return 1e6 * min(timeit.repeat(work, number=200, repeat=10)) / 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    z = torch.randn(4, 64, device=device, requires_grad=True)
    labels = torch.arange(4, device=device)

    def report(name: str, loss: Callable[[], torch.Tensor]) -> None:
        def both() -> object:
            return torch.autograd.grad(loss(), z)

        print(
            f"{name}: forward {microseconds(loss):.0f} µs, both {microseconds(both):.0f} µs", end=""
        )
        # PyTorch hands a GPU's backward to another thread, whose waking costs more than the work.
        with torch.autograd.set_multithreading_enabled(False):
            print(f", both on one thread {microseconds(both):.0f} µs")

    report("fusel.torch", lambda: cross_entropy(z, labels).value)
    report("F.cross_entropy", lambda: torch.nn.functional.cross_entropy(z, labels))


if __name__ == "__main__":
    main()
