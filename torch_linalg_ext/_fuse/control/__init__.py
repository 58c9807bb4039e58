"""Loops, branches and custom derivatives: the nodes of a graph that hold graphs of their own."""
