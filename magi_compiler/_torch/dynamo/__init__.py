"""Tracing with Dynamo. `capturing` drives a trace, `guards` reads its guards, and `repairs/` corrects it."""
