"""One function for each kind of guard step, grouped by what it looks at.

Each takes the context, the step, its register and the value there. It raises `Mismatch` if the step does not hold.
Otherwise it emits the instructions that check the same on later calls.
"""
