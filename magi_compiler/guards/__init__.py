"""Guards: the conditions under which a program gives eager's answer, from Dynamo's guards to the check of each call.

1. `translate.py` turns a trace's guards into a guard tree (`tree.py`), by the rules in `rules.py`.
2. `assemble.py` turns the tree into a list of steps, which is stored with the program.
3. `bind.py` checks the steps against one call, and returns instructions.
4. `checker.py`, or the same in C (`csrc/dispatcher.c`), runs the instructions on each later call.

`steps/` defines every kind of step, and says how to add one.
"""
