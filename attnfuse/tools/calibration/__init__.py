"""`attnfuse calibrate`: times the candidates on this GPU, and writes its profile."""
