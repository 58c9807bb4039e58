"""The CPU's back end: an interpreter on SIMD packs (csrc/tape)."""
