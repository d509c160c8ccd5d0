"""From stored data to a callable. Nothing here imports Dynamo or Inductor."""
