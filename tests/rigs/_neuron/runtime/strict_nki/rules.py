"""The two kinds of rule: AWS's, which each name their page, and the limits of this model."""

from enum import Enum


class Page(Enum):
    """Paths in https://github.com/aws-neuron/aws-neuron-sdk at commit 81ce03ae (SDK 2.32.0)."""

    ARCHITECTURE = "nki/guides/architecture/trainium_inferentia2_arch.rst"
    ISA = "nki/api/nki/isa/__init__.py"
    LANGUAGE_API = "nki/api/nki/language/__init__.py"
    MIGRATION = "nki/migration/index.rst"
    SIMULATOR = "nki/guides/nki_simulator.rst"
    TROUBLESHOOTING = "neuron-runtime/nrt-troubleshoot.rst"


class Violation(Exception):
    """A kernel broke a documented rule, or relied on something undocumented."""


def require(condition, rule, page):
    if not condition:
        raise Violation(f"{rule} ({page.value})")


def restrict(condition, rule):
    """A rule of ours. AWS promises nothing beyond it, or this model covers nothing beyond it."""
    if not condition:
        raise Violation(f"{rule} (the stand-in's own limit)")
