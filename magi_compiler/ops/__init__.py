"""Registering Python functions as custom ops (`magi_register_custom_op`), and calling those from compiled code."""
