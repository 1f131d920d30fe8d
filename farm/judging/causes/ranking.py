"""Puts the causes that checks saw and those that a comparison found in one order."""

from dataclasses import replace

from farm.model.causes import Cause
from farm.model.verdict import Finding


def rank_causes(findings: list[Finding], warnings: list[Finding]) -> list[Cause]:
    stated = [*findings, *(each for each in warnings if each not in findings)]
    return [replace(each.cause, message=each.cause.message or each.message) for each in stated if each.cause]
