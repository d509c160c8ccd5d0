"""Cutting Dynamo's graph into the subgraphs (*pieces*) that are compiled: `analyse`, `choose_cuts`, `split_graph`."""
