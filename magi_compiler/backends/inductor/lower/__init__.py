"""Rewriting the code that Inductor generates into forms that run without Inductor."""
