"""`check_pieces`: comparing each compiled subgraph (*piece*) with its *baseline*, the same graph run op by op.

1. `gate` and `verdicts` decide whether a call needs a check, and store what came of it. A warm start needs only these.
2. `trial` runs either form on copies of the call's operands, so that the check has no effect on the call.
3. `surrogates` stands in for the ops that must run only once: users' ops, collectives and random ops.
4. `compare` judges the two outcomes, if `memory` finds room for them.
5. If only strides differ, `layouts` copies those outputs into eager's layout on each call.
6. If anything else differs, `blame` finds the first op at fault, and `reproducer` writes a script that shows it.
"""
