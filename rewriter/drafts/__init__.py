"""Sites that exist only after some algebra.

That is sketched in the shadow, and reaches the graph if they are chosen.
"""
