"""The commands, by job. Docstrings are the help text.

A command wraps a public function, which is imported when the command runs. Its arguments are validated first.
"""
