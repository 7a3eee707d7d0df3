"""Reads a graph and gives a match, or the reason there is none. Never edits the graph, knows no GPU."""
