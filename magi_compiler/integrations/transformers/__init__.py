"""The conventions of transformers."""
