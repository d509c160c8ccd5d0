"""Differential testing in bulk: torch's own ops and modules, and random models, compiled and compared with eager."""
