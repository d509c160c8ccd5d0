"""Cutting Dynamo's graph into pieces: `analyse`, then `plan_cuts`, then `split_graph`."""
