"""Turns what trainers already write, logs and metric files, into events."""

from farm.readers.files import read_file
from farm.readers.follower import FileFollower
from farm.readers.log import LogReader

__all__ = ["FileFollower", "LogReader", "read_file"]
