"""A library checks a tape before it runs it."""

import pytest
import torch

from torch_linalg_ext._dispatch import native

OPS = native.cpu.ops


def doubling(**changes):
    """The words of a tape that doubles one float32 into register 2. Register 0 is its status."""
    add, end = OPS.find_instruction("add"), OPS.find_instruction("end")
    parts = {
        "head": [0, 3, 0],
        "inputs": [1, 1, 1, 0, 1],
        "outputs": [1, 2, 0, 0, 0],
        "constants": [1, 0, 0],
        "sites": [0],
        "setup": [end],
        "body": [add, 2, 1, 1, end],
    }
    return torch.tensor([word for part in (parts | changes).values() for word in part])


def test_a_valid_tape_runs_on_valid_inputs():
    tape, x = OPS.load_tape(doubling()), torch.arange(5.0)
    assert [y.tolist() for y in OPS.run_tape(tape, 5, [x])] == [(2 * x).tolist()]
    for count, inputs in [(6, [x]), (5, [x.double()]), (5, [x, x]), (5, [torch.ones(5, 2)])]:
        with pytest.raises(RuntimeError, match="input"):
            OPS.run_tape(tape, count, inputs)
    OPS.free_tape(tape)
    with pytest.raises(RuntimeError, match="no such tape"):
        OPS.run_tape(tape, 5, [x])


def damages():
    add, call, products, end = map(OPS.find_instruction, ("add", "call", "products", "end"))
    inverse = [1, native.cpu.kernels["inv"][1], 0, 1]
    return [
        ({"head": [0, 1 << 40, 0]}, "too many registers"),
        ({"inputs": [1, 1, 3, 0, 1]}, "input is out of range"),
        ({"outputs": [1, 2, 0, 1, 0]}, "output is out of range"),
        ({"constants": [1, 3, 0]}, "register is out of range"),
        ({"body": [add, 2, -1, 1, end]}, "register is out of range"),
        ({"body": [add, 2, 1]}, "cut short"),
        ({"body": [end + 1]}, "unknown"),
        ({"body": [end, end]}, "follow its end"),
        ({"body": [products, 1000, 0, 2, 0, 1, 1]}, "cut short"),
        ({"body": [call, 0, 3, 1, 2, 0, end]}, "no such site"),
        ({"sites": [*inverse, 2, 2], "body": [call, 0, 3, 1, 2, 0, end]}, "wrong number of registers"),
        ({"sites": [*inverse, 2, 3]}, "wrong shape"),
        ({"sites": [*inverse, 1000, 1000]}, "no kernel takes"),
        ({"sites": [1, max(request for _, request in native.cpu.kernels.values()) * 2]}, "no such kernel"),
    ]


@pytest.mark.parametrize(("changes", "message"), damages())
def test_a_damaged_tape_is_refused(changes, message):
    with pytest.raises(RuntimeError, match=message):
        OPS.load_tape(doubling(**changes))
