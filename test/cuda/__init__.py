"""The GPU's code: on the emulator, on the simulator, under NVRTC, and on a GPU if there is one."""
