"""The command-line interface: argument parsing and exit codes."""
