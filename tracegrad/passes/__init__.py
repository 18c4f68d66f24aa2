"""Graph to graph, one pass a file or a folder. They are listed here in the order that a function meets them.

While it is traced, run by `transforms`:

    stabilize/          formulas that overflow or cancel become stable primitives
    couple/             functions of a spectrum become differentiable at repeated values
    differentiate/      forward and reverse mode, and users' own derivative rules
    batch               `vmap`; with `moving_windows`, for slices that start elsewhere in each instance
    effects             guards move ahead of prints and messages

When it is compiled, run by `runtime.pipeline`, whose table gives each its name and its condition:

    user_rules, optional        rewrites that the user asks for
    start_early                 messages between ranks overlap other work
    unify_sizes, short_axes     run-time sizes
    complex/, addresses         complex numbers become real ones, and lists become integers
    control/                    loops and branches
    simplify/                   folding, algebra and decomposition; it runs again after most other passes
    convolution/                an algorithm and a layout for each
    narrow_sorts, orient_products, pairs    the same results for less work
    for_gpu, parallel_swaps     what relies on an order of execution

What they are built from:

    rewrite             rebuilds a whole graph through a table of rules
    sweep               replaces a few nodes and shares the rest, at any depth of nesting
    running             the options of a compilation, and running a pass under its name
"""
