"""The frozen description of an attention, its expressions and launch plans, and their PyTorch evaluation."""
