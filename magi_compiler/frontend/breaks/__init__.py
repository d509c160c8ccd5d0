"""Running a function that has graph breaks, so that only the statements with a break run in Python.

The function is rewritten once, wherever its breaks lie. Its statements are numbered, and before each one
it asks its `Frame` whether compiled code can take over. Compiled code runs a *region*: a run of statements, made into a
function of its own. All Python runs in the one frame of the rewritten function, which holds every variable. So
tracebacks, handlers, the depth of the stack and the lifetimes of objects are those of the original.

1. `sources.py` finds the function's syntax tree.
2. `operands.py` gives the calls inside a statement statements of their own.
3. `variables.py` says which values pass between statements.
4. `outline.py` numbers the statements, and finds the one at a break's position.
5. `rewrite.py` makes the rewritten function, and `regions.py` the regions, both with the help of `syntax.py`.
6. `running.py` chooses the regions during a call, and moves values in and out of them. `loops.py` adds to the
   statements left to Python, around a loop whose trip count depends on a tensor's size. `parts.py` compiles
   the regions, and the functions that Python calls, as targets of their own.
"""
