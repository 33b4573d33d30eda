"""Holds what every command needs: errors, signals, the terminal and output files.

Of the parts of `cli/`, it may import none of the others.
"""
