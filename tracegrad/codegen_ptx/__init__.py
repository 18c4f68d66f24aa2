"""Schedules the loop IR for NVIDIA GPUs, and emits it as PTX. Nothing here needs a GPU or a CUDA package.

`generate` turns a graph into a `plan.Plan`, whose kernels `target` makes PTX of. They are of five kinds:

    schedule/, rows              loop nests in general; `reductions` sorts their combining stores
    transposes                   nests that read across the grain of memory
    small_loops, thread_loops    whole loops that each thread can run by itself
    contraction/                 convolutions
    routines/                    sorts, scans, searches and sparse products

They are written with `body` for statements, `lanes` for expressions, `frame` for addresses, and `threads` for what
only a GPU has.
"""
