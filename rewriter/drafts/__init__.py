"""Sites that exist only after some algebra. It is sketched in the shadow, and reaches the graph if they are chosen."""
