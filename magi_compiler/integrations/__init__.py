"""What is known of other libraries, with one module for each. None of those libraries is imported here.

`conventions.py` answers the questions that concern several of them. All of it serves as hints: the guards still check
every call, so a wrong hint costs a trace.
"""
