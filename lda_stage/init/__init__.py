"""The `init` command: generates a starter config from a profile of the input."""
