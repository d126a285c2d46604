"""CPU stand-ins for the two CUDA flash kernels. They share no code with the library."""
