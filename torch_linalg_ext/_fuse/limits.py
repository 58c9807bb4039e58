"""What cannot be fused."""

LONG = 128  # a dimension beyond this size becomes a loop
MOST_ENTRIES = 1 << 16  # of any one tensor of an item, not counting its longest dimension if that is long
MOST_LONG_ENTRIES = 1 << 26  # of a tensor that the function makes, with that dimension
MOST_KERNEL_ENTRIES = 32 * 32  # of an operand of a kernel
MOST_OPS = 20_000  # that a function may call
MOST_SCALARS = 500_000  # the length of a program, in which a dot product counts once
MOST_TERMS = 6_000_000  # of all its dot products
MOST_REGISTERS = 1 << 18  # real numbers that are live at once
MOST_SCRATCH = 1 << 23  # numbers that an item keeps in memory, such as a loop's carries for its backward pass

SHORTEN = "write long Python loops with torch_linalg_ext.scan, or fuse the function in parts"


class Unsupported(Exception):
    """The function does something that a fused program cannot."""

    place = ""  # the user's file and line, once known
    node: int | None = None  # of the outermost graph

    def __init__(self, cause: str, remedy: str = "do that outside the fused function") -> None:
        super().__init__(cause)
        self.remedy = remedy


class DependsOnStrides(Unsupported):
    def __init__(self, place: str = "") -> None:
        super().__init__(
            "what it does depends on the strides of a tensor",
            "start from clone(memory_format=torch.contiguous_format) of that tensor",
        )
        self.place = place
