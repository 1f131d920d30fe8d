"""`farm dashboard`: the whole history as a static site."""
