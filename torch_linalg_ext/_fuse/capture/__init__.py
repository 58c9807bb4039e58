"""From a Python function to a graph of ops, and the guards that say when that graph still holds."""
