"""The `torch.compile` backend, which fuses code that is written for a batch. docs/compile.md has the stages.

Only registration.py is imported with the package: the rest needs Dynamo, which takes seconds to import.
"""
