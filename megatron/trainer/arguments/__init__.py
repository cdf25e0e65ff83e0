"""From a command line to a `RunConfig`."""
