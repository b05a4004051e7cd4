"""Graph-to-graph passes that prepare a program for conversion."""
