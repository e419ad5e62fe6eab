"""Starting one program on many hosts, a module for each kind of cluster.

These use the standard library alone, and import each other relatively, so that the scripts in `launch/` can run
them where nothing is installed.
"""
