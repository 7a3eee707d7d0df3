"""The layers of flash-attn that attention code uses."""
