"""A Strands Agents sandbox in which a Bulkhead policy decides every command and file."""

from ._box import BoxError
from ._sandbox import BulkheadSandbox

__all__ = ["BoxError", "BulkheadSandbox"]
