"""The version of the package and of its storage format."""

VERSION = "0.3.0"
FORMAT_VERSION = 3  # of state.json and of a run's files
