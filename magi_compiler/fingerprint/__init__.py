"""Serialising and fingerprinting values, so that another process can rebuild or recognise them."""
