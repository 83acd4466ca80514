"""Builds and compiles grammars in worker processes, since a grammar can crash the compiler or run it without bound."""
