"""How a call reaches a kernel, whatever the op."""
