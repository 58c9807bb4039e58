"""torch_linalg_ext.testing."""
