"""Writes the body of a program's one function.

`blocks` goes through the steps, and `placement` gives their buffers memory. `writer` calls kernels, `products` and
`calls` call the runtime library, and `repeat` and `spread` write loops. `probes` adds a profile's timers to all that.
`forecast` is a second function, for run-time sizes.
"""
