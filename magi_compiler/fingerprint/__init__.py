"""How a value is written down, so that another process can rebuild or recognise it."""
