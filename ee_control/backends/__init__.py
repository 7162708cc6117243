"""The backends that run a program, and the chooser that picks one."""
