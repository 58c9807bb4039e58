"""The GPU's back end: CUDA C++ from the typed form, which _cuda/ compiles and launches."""
