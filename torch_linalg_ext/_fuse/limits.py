"""What cannot be fused."""

MOST_ENTRIES = 1 << 16  # of any one tensor of an item
MOST_KERNEL_ENTRIES = 32 * 32  # of an operand of a kernel
MOST_OPS = 20_000  # that a function may call
MOST_SCALARS = 500_000  # the length of a program, in which a dot product counts once
MOST_TERMS = 6_000_000  # of all its dot products
MOST_REGISTERS = 1 << 18  # real numbers that are live at once


class Unsupported(Exception):
    """The function does something that a tape cannot. The message says what."""

    place = ""  # the user's file and line, once known
