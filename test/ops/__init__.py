"""Generic tests: each one runs over the entries of `torch_linalg_ext.testing.op_db`."""
