"""Writes a kernel of the loop IR as a function that threads call once for each task. From the outside in:

schedule    the tasks, the tiles and the partial results, with `cuts` and `register_tiles`
tasks       the function: its scratch memory, and its loop over tiles
nests       one nest's loops, as `vectorizing` and `margins` advise; `strips` has those of a transposition
body        its statements, with `accumulate` for the totals of reductions
lanes       expressions, loads and stores for one vector, with `masked`
frame       what all of these know of buffers and loop variables
"""
