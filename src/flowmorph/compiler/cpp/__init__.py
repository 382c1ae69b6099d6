"""The C++ target: a transpiler for the kernels' Python source, and their primitives in `vector_types.hpp`."""
