"""The only package that imports Ray: the connection, the actors and their placement."""
