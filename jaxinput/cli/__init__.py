"""The `jaxinput` command line, a file per command."""
