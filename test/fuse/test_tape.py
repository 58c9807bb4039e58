"""A library checks a tape before it runs it."""

import pytest
import torch

from torch_linalg_ext._dispatch import native

OPS = native.cpu.ops
ADD, CALL, LOAD, STORE, LOOP, REPEAT, PRODUCTS, END = map(
    OPS.find_instruction, ("add_float", "call", "load", "store", "loop", "repeat", "products", "end")
)


def scalar_at(register):
    """A list of one tensor, with a float32 for each item."""
    return [1, 0, 0, 0, register, 0, 0]


def doubling(**changes):
    """The words of a tape that doubles one float32, from register 1 into register 2."""
    parts = {
        "head": [6, 4],
        "inputs": scalar_at(1),
        "outputs": scalar_at(2),
        "scratch": [0],
        "signals": [0],
        "constants": [0],
        "sites": [0],
        "setup": [END],
        "body": [ADD, 2, 1, 1, END],
    }
    return torch.tensor([word for part in (parts | changes).values() for word in part])


def test_a_valid_tape_runs_on_valid_inputs():
    tape, x = OPS.load_tape(doubling()), torch.arange(5.0)
    assert [y.tolist() for y in OPS.run_tape(tape, 5, [x], False)] == [(2 * x).tolist()]
    for count, inputs in [(6, [x]), (5, [x.double()]), (5, [x, x]), (5, [torch.ones(5, 2)])]:
        with pytest.raises(RuntimeError, match="input"):
            OPS.run_tape(tape, count, inputs, False)
    OPS.free_tape(tape)
    with pytest.raises(RuntimeError, match="no such tape"):
        OPS.run_tape(tape, 5, [x], False)


def damages():
    inverse = [1, native.cpu.kernels["inv"][1], 0, 0, 1]
    return [
        ({"head": [1 << 40, 4]}, "too many registers"),
        ({"inputs": scalar_at(6)}, "buffer is out of range"),
        ({"outputs": [1, 0, 0, 0, 2, 0, 1, 5]}, "buffer is out of range"),
        ({"scratch": [1, 0, 0, 0, -1, 0, 2, 1 << 30, 1 << 30]}, "buffer is too large"),
        ({"signals": [1, 6]}, "register is out of range"),
        ({"constants": [1, 1, 5, 0]}, "register is out of range"),
        ({"body": [ADD, 2, -1, 1, END]}, "register is out of range"),
        ({"body": [ADD, 2, 1]}, "cut short"),
        ({"body": [END + 1]}, "unknown"),
        ({"body": [END, END]}, "follow its end"),
        ({"body": [PRODUCTS, 1000, 0, 2, 0, 1, 1]}, "cut short"),
        ({"body": [LOAD, 2, 2, 0, 1, 4, 0, END]}, "no such buffer"),
        ({"body": [STORE, 2, 0, 0, 1, 4, 0, END]}, "used the wrong way"),
        ({"setup": [LOAD, 2, 0, 0, 1, 4, 0, END]}, "setup uses an item's tensor"),
        ({"body": [LOOP, 4, 3, 0, 5, END]}, "no end"),
        ({"body": [REPEAT, 4, 3, 0, 0, 9, END]}, "no start"),
        ({"body": [LOOP, 4, 3, 0, 99, REPEAT, 4, 3, 0, 0, 9, END]}, "jumps astray"),
        ({"body": [CALL, 0, 3, 1, 2, 0, END]}, "no such site"),
        ({"sites": [*inverse, 2, 2], "body": [CALL, 0, 3, 1, 2, 0, END]}, "wrong number of registers"),
        ({"sites": [*inverse, 2, 3]}, "wrong shape"),
        ({"sites": [*inverse, 1000, 1000]}, "no kernel takes"),
        ({"sites": [1, max(request for _, request in native.cpu.kernels.values()) * 2]}, "no such kernel"),
    ]


@pytest.mark.parametrize(("changes", "message"), damages())
def test_a_damaged_tape_is_refused(changes, message):
    with pytest.raises(RuntimeError, match=message):
        OPS.load_tape(doubling(**changes))
