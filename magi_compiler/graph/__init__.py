"""Cutting Dynamo's graph into pieces: `analyse`, then `choose_cuts`, then `split_graph`."""
