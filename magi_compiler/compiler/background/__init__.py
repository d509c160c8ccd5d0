"""Compiling in another process, for `compile_on_miss="background"`.

A miss forks a **worker**, which thus has the call exactly as it was, and shares the weights. It compiles into the cache
and ends, and a later miss finds the program there. A thread would not do, as a compile holds process-wide state.

    jobs       in the caller: which misses start a worker, and how its outcome is handled
    process    a child that is cut off from its parent's files and signals, and dies with it
    supervisor the worker's parent, which reports its exit code to the caller
    task       in the worker: the compile, and its outcome
    tensors    in the worker: releasing the memory of large tensors
    snapshot   in the worker: the call as a pickle, for a new interpreter where a forked one may not use the GPU
"""
