"""Export to MLIR."""
