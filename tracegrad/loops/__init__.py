"""The loop IR, lowering into it, and the LLVM text that every target shares.

The IR is plain data, with a `printer` and a `verifier`. From the top down:

    steps           a program: kernels, matrix products, branches, loops and calls
    nest            the loops of a kernel, around stores and checks
    scalars         buffers, and the expression for one element
    index           the integers in addresses and extents

`lower` makes it from a graph, in these stages:

    successors, materialize         which arrays are changed in place, and which values get a buffer
    operations, products            a nest or a step for each of those, collected by `emitter`
    elements, decays, nesting       the expression that a nest stores, and the order of its loops
    fuse, merge, followers          nests become kernels, as `costs`, `tiles` and `turning` advise
    in_place                        which carries and arguments can be overwritten

A target then writes `llvm` text, with `addressing` for indices, and `elementwise`, `conversions` and `math` for
arithmetic. `memory` places its temporaries.
"""
