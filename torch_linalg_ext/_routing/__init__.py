"""Sends calls of torch's own functions to our ops: in the whole process, or inside a block."""
