"""Export to MLIR through torch-mlir, which the extra `attnfuse[mlir]` installs."""

from attnfuse.mlir.api import Export, export

__all__ = ["Export", "export"]
