"""Lightning under its older package name."""

from .lightning import attach as attach
