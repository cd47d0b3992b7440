"""Checks and compiles a file for one kind of hardware, with that hardware's own tool."""
