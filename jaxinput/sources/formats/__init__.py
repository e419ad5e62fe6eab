"""The built-in formats. Each is a module, or a package with a `reader` module."""
