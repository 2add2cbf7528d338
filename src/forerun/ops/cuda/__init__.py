"""The back end for NVIDIA GPUs, in Triton. With TRITON_INTERPRET=1 the same kernels run, slowly, on a CPU.

Three rules keep a row's bits independent of its batch, and every kernel here follows them:

- Orders of summation come from the model's shape. The number of rows chooses nothing but a product's tile.
- Whatever else varies from pass to pass is listed in `do_not_specialize`, so it changes no machine code.
- The compiler may not fuse a product into a sum, since it need not do so alike for each row of a tile.

No result depends on the order in which a launch's programs run. Offsets that can pass 2**31 are int64.
"""
