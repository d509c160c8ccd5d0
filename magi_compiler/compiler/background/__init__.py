"""Compiling in another process, for `compile_on_miss="background"`.

A miss forks a **worker**, which so has the call exactly as it was, and shares the weights. It compiles into the cache
and ends, and a later miss finds the program there. A thread would not do, as a compile holds process-wide state.

    jobs       in the caller: which misses start a worker, and what is made of its outcome
    process    a child that is cut off from its parent's files and signals, and dies with it
    task       in the worker: the compile, and its outcome
    tensors    in the worker: letting go of the memory of large tensors
    snapshot   in the worker: the call as a pickle, for a new interpreter where a forked one may not use the GPU
"""
