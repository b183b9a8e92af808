"""One module for each subcommand, which defines it as `command`.

`--help` imports them all, so each imports what it needs only when it runs.
"""
