"""The CPU target: from the loop IR to loaded machine code. Start reading at `generate`.

A program
    generate    writes the one native function of a graph, and gives a `program.Program`
    steps/      that function's body: memory, branches, loops, and the calls of kernels and routines
    kernels/    the functions that run loop nests, a task and a vector at a time
    abi         how all of these call each other
    machine     the processor, and compiling and loading for it

The runtime library, whose parts serve all programs, and which `support` loads as they are needed
    pool, allocator, entry/             threads, memory, and the call from Python
    gemm/, contraction/, winograd/      matrix products and convolutions
    following                           the kernels that start on a product's rows before it has ended
    lapack/, fourier                    the calls of SciPy's LAPACK and NumPy's FFT
    sorting/, sparse/, lists, ranks/    sorts and searches, sparse products, `tg.List`, and MPI
"""
