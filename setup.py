"""The native dispatcher. It is optional: where it cannot be built, its Python twin runs."""

from setuptools import Extension, setup

setup(ext_modules=[Extension("magi_compiler._native", ["csrc/dispatcher.c"], optional=True)])
