"""The command line, and what its subcommands need."""
