"""The runtime, which turns a stored program into a callable. Nothing here imports Dynamo or Inductor."""
