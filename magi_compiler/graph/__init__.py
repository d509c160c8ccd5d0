"""From Dynamo's graph to pieces, and the glue that calls them."""
